name: train-acceptance
description: Install a candidate wheel, train with it, and judge every rank's evidence.
branding:
  icon: check-circle
  color: green

inputs:
  wheels:
    description: Candidate wheels and sdists, as files, folders or globs, one on each line. Default dist.
  from-index:
    description: Released versions instead, like peft==0.22.0 or peft@latest.
  config:
    description: The config. Default acceptance.yml.
  cases:
    description: Only these cases.
  model:
    description: One case with this model, and no config. With config, its cases of this model, or its first case with this model.
  recipe:
    description: With model, trainer (the default) or llamafactory.
  device:
    description: With model, cuda (the default) or cpu.
  ranks:
    description: With model, how many. Default 1.
  executor:
    description: Where jobs run. Either local, or slurm for a runner on a login node.
    default: local
  gpu-wait:
    description: How long to wait for each lease of GPUs.
    default: 2h
  output:
    description: The folder for the evidence. Default a new one in the runner's temporary folder.
  upload-evidence:
    description: Whether to upload the evidence as an artifact, on failure too.
    default: "true"
  fail-fast:
    description: Whether to stop the other cases once one is rejected.
    default: "false"
  offline:
    description: Whether to use cached packages and models only.
    default: "false"
  index-url:
    description: Where the project's own releases are, if not on the default index.
  lock:
    description: The output lock of the plan action.
  compare-with:
    description: Folders of earlier evidence. Packages that resolve differently now are reported.
  blame:
    description: Whether to find the dependency that makes a case fail, by bisecting against compare-with.
    default: "false"
  wheelhouse:
    description: A folder with the tool's own dependencies, for a host with no network.

outputs:
  status:
    description: passed, rejected or inconclusive.
    value: ${{ steps.run.outputs.status }}
  evidence:
    description: The folder that holds the evidence and the reports.
    value: ${{ steps.run.outputs.evidence }}
  digest:
    description: The candidate's SHA-256. For several, that of their sha256sum listing.
    value: ${{ steps.run.outputs.digest }}

runs:
  using: composite
  steps:
    - id: install
      name: Install train-acceptance
      shell: bash
      env:
        ACCEPT_WHEELHOUSE: ${{ inputs.wheelhouse }}
      run: bash "$GITHUB_ACTION_PATH/action/install.sh"

    - id: run
      name: Run
      shell: bash
      env:
        TOOL_PYTHON: ${{ steps.install.outputs.python }}
        ACCEPT_WHEELS: ${{ inputs.wheels }}
        ACCEPT_FROM_INDEX: ${{ inputs.from-index }}
        ACCEPT_CONFIG: ${{ inputs.config }}
        ACCEPT_CASES: ${{ inputs.cases }}
        ACCEPT_MODEL: ${{ inputs.model }}
        ACCEPT_RECIPE: ${{ inputs.recipe }}
        ACCEPT_DEVICE: ${{ inputs.device }}
        ACCEPT_RANKS: ${{ inputs.ranks }}
        ACCEPT_EXECUTOR: ${{ inputs.executor }}
        ACCEPT_GPU_WAIT: ${{ inputs.gpu-wait }}
        ACCEPT_OUTPUT: ${{ inputs.output }}
        ACCEPT_UPLOAD_EVIDENCE: ${{ inputs.upload-evidence }}
        ACCEPT_FAIL_FAST: ${{ inputs.fail-fast }}
        ACCEPT_OFFLINE: ${{ inputs.offline }}
        ACCEPT_INDEX_URL: ${{ inputs.index-url }}
        ACCEPT_LOCK: ${{ inputs.lock }}
        ACCEPT_COMPARE_WITH: ${{ inputs.compare-with }}
        ACCEPT_BLAME: ${{ inputs.blame }}
      # exec: on a cancellation the runner signals one process only.
      run: exec "$TOOL_PYTHON" -I -m acceptance action run

    - if: always() && steps.run.outputs.artifact != ''
      name: Upload the evidence
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.run.outputs.artifact }}
        path: ${{ steps.run.outputs.evidence }}
        if-no-files-found: warn
