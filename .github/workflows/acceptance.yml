# A reusable workflow: one job for each case, all with one resolved lock. Gate and publish in the calling
# workflow, since trusted publishing does not work from a reusable one. It takes the actions from the repository
# and the commit by which it is called.
name: acceptance
on:
  workflow_call:
    inputs:
      artifact:
        description: The artifact that holds the candidate wheels and sdists.
        type: string
        default: dist
      config:
        description: The config.
        type: string
        default: acceptance.yml
      cases:
        description: Only these cases.
        type: string
        default: ""
      gpu-wait:
        description: How long to wait for each lease of GPUs.
        type: string
        default: 2h
      share-lock:
        description: Whether to resolve once, on a hosted runner. It must be able to reach your indexes.
        type: boolean
        default: true
    secrets:
      hub-token:
        description: For gated models. Jobs never see it.
        required: false
permissions: {}

jobs:
  plan:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      lock: ${{ steps.plan.outputs.lock }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ inputs.artifact }}
          path: dist
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: .train-acceptance
          persist-credentials: false
      - id: plan
        uses: ./.train-acceptance/plan
        with:
          wheels: ${{ inputs.share-lock && 'dist' || '' }}
          config: ${{ inputs.config }}
          cases: ${{ inputs.cases }}
          gpu-wait: ${{ inputs.gpu-wait }}

  accept:
    needs: plan
    name: ${{ matrix.case }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runs-on }}
    timeout-minutes: ${{ matrix.timeout-minutes }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ inputs.artifact }}
          path: dist
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: .train-acceptance
          persist-credentials: false
      - uses: ./.train-acceptance
        env:
          TRAIN_ACCEPTANCE_TORCH_BACKEND: ${{ runner.environment == 'github-hosted' && 'cpu' || '' }}
          HF_TOKEN: ${{ secrets.hub-token }}
        with:
          wheels: dist
          config: ${{ inputs.config }}
          cases: ${{ matrix.case }}
          gpu-wait: ${{ inputs.gpu-wait }}
          lock: ${{ needs.plan.outputs.lock }}
