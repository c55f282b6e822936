name: train-acceptance plan
description: Turn the config's cases into a job matrix.

inputs:
  config:
    description: The config. Default acceptance.yml.
  cases:
    description: Only these cases.
  gpu-wait:
    description: The wait that each job's time limit must allow for.
    default: 2h
  wheels:
    description: The candidates, if all jobs are to share one resolved lock.
  wheelhouse:
    description: A folder with the tool's own dependencies, for a host with no network.

outputs:
  matrix:
    description: For strategy.matrix. Each entry has case, runs-on and timeout-minutes.
    value: ${{ steps.plan.outputs.matrix }}
  lock:
    description: For the input lock of each job.
    value: ${{ steps.plan.outputs.lock }}

runs:
  using: composite
  steps:
    - id: install
      name: Install train-acceptance
      shell: bash
      env:
        ACCEPT_WHEELHOUSE: ${{ inputs.wheelhouse }}
      run: bash "$GITHUB_ACTION_PATH/../action/install.sh"

    - id: plan
      name: Plan
      shell: bash
      env:
        TOOL_PYTHON: ${{ steps.install.outputs.python }}
        ACCEPT_CONFIG: ${{ inputs.config }}
        ACCEPT_CASES: ${{ inputs.cases }}
        ACCEPT_GPU_WAIT: ${{ inputs.gpu-wait }}
        ACCEPT_WHEELS: ${{ inputs.wheels }}
      run: exec "$TOOL_PYTHON" -I -m acceptance action plan
