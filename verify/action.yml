name: train-acceptance verify
description: After the upload, check that the index serves the tested bytes.

inputs:
  evidence:
    description: Folders of evidence, one on each line. By default the workflow run's artifacts are downloaded.
  dist:
    description: The folder that the gate was given, if it lacks some of the files that the run was given.
  index-url:
    description: The simple index of the release. Default PyPI.
  wait:
    description: How long to wait for the files to appear.
    default: 15m
  wheelhouse:
    description: A folder with the tool's own dependencies, for a host with no network.

outputs:
  status:
    description: passed, rejected or inconclusive.
    value: ${{ steps.verify.outputs.status }}
  pins:
    description: The released versions, for the input from-index.
    value: ${{ steps.verify.outputs.pins }}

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
        path: ${{ runner.temp }}/acceptance-evidence-for-verify

    - id: verify
      name: Verify
      shell: bash
      env:
        TOOL_PYTHON: ${{ steps.install.outputs.python }}
        ACCEPT_DOWNLOADED: ${{ runner.temp }}/acceptance-evidence-for-verify
        ACCEPT_EVIDENCE: ${{ inputs.evidence }}
        ACCEPT_DIST: ${{ inputs.dist }}
        ACCEPT_INDEX_URL: ${{ inputs.index-url }}
        ACCEPT_WAIT: ${{ inputs.wait }}
      run: exec "$TOOL_PYTHON" -I -m acceptance action verify
