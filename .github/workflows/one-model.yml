name: one model
on:
  workflow_dispatch:
    inputs:
      from-index:
        description: Released versions, like peft==0.22.0
        required: true
      model:
        description: A hub id, or tiny:llama
        required: true
      recipe:
        description: The trainer
        type: choice
        options: [trainer, llamafactory]
        default: trainer
      device:
        description: cuda needs a runner with the labels self-hosted and gpu
        type: choice
        options: [cpu, cuda]
        default: cpu
      ranks:
        description: How many ranks
        default: "1"
permissions: {}

jobs:
  accept:
    runs-on: ${{ fromJSON(inputs.device == 'cuda' && '["self-hosted", "gpu"]' || '["ubuntu-latest"]') }}
    timeout-minutes: 480
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./
        env:
          # A hosted runner has no GPU, and no room for torch's CUDA build.
          TRAIN_ACCEPTANCE_TORCH_BACKEND: ${{ runner.environment == 'github-hosted' && 'cpu' || '' }}
        with:
          from-index: ${{ inputs.from-index }}
          model: ${{ inputs.model }}
          recipe: ${{ inputs.recipe }}
          device: ${{ inputs.device }}
          ranks: ${{ inputs.ranks }}
