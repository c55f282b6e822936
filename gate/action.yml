name: train-acceptance gate
description: Judge the evidence again, and stage exactly the accepted files. It never runs the candidate.

inputs:
  config:
    description: The config. Default acceptance.yml.
  model:
    description: In place of a config, the model of a quick start. In a rehearsal, the one model that ran.
  recipe:
    description: With model, trainer (the default) or llamafactory.
  device:
    description: With model, cuda (the default) or cpu.
  ranks:
    description: With model, how many. Default 1.
  evidence:
    description: Folders of evidence, one on each line. By default the workflow run's artifacts are downloaded.
  dist:
    description: The folder that is to be uploaded.
    default: dist
  index-url:
    description: The simple index of the release. Default PyPI.
  offline:
    description: Whether to leave the index unasked.
    default: "false"
  stage:
    description: A new folder in the workspace, for the staged files and the statement.
    default: acceptance-staged
  token:
    description: With which to ask whether an earlier attempt of this workflow run rejected the wheels.
    default: ${{ github.token }}
  rehearsal:
    description: Whether to judge only, and stage nothing for an upload.
    default: "false"
  wheelhouse:
    description: A folder with the tool's own dependencies, for a host with no network.

outputs:
  status:
    description: passed, rejected or inconclusive.
    value: ${{ steps.gate.outputs.status }}
  staged:
    description: The folder with the accepted files that the index does not have yet. Set on a pass only.
    value: ${{ steps.gate.outputs.staged }}
  pending:
    description: How many files that folder holds.
    value: ${{ steps.gate.outputs.pending }}
  projects:
    description: Their projects in dependency order, as a JSON list.
    value: ${{ steps.gate.outputs.projects }}
  staged-by-project:
    description: A folder with the same files, in a subfolder for each project.
    value: ${{ steps.gate.outputs.staged-by-project }}
  statement:
    description: The file with the in-toto test result.
    value: ${{ steps.gate.outputs.statement }}
  digest:
    description: As the run's, of the accepted files.
    value: ${{ steps.gate.outputs.digest }}

runs:
  using: composite
  steps:
    - id: install
      name: Install train-acceptance
      shell: bash
      env:
        ACCEPT_WHEELHOUSE: ${{ inputs.wheelhouse }}
      run: bash "$GITHUB_ACTION_PATH/../action/install.sh"

    - if: inputs.evidence == ''
      name: Download the evidence of every job and attempt
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: acceptance-evidence-*
        path: ${{ runner.temp }}/acceptance-evidence-for-gate

    - id: gate
      name: Gate
      shell: bash
      env:
        TOOL_PYTHON: ${{ steps.install.outputs.python }}
        ACCEPT_DOWNLOADED: ${{ runner.temp }}/acceptance-evidence-for-gate
        ACCEPT_CONFIG: ${{ inputs.config }}
        ACCEPT_MODEL: ${{ inputs.model }}
        ACCEPT_RECIPE: ${{ inputs.recipe }}
        ACCEPT_DEVICE: ${{ inputs.device }}
        ACCEPT_RANKS: ${{ inputs.ranks }}
        ACCEPT_EVIDENCE: ${{ inputs.evidence }}
        ACCEPT_DIST: ${{ inputs.dist }}
        ACCEPT_INDEX_URL: ${{ inputs.index-url }}
        ACCEPT_OFFLINE: ${{ inputs.offline }}
        ACCEPT_STAGE: ${{ inputs.stage }}
        ACCEPT_TOKEN: ${{ inputs.token }}
        ACCEPT_REHEARSAL: ${{ inputs.rehearsal }}
      run: exec "$TOOL_PYTHON" -I -m acceptance action gate

    - if: always() && steps.gate.outputs.artifact != ''
      name: Keep the statement
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.gate.outputs.artifact }}
        path: ${{ steps.gate.outputs.artifact-folder }}
        if-no-files-found: error
