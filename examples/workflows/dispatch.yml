# Builds the chosen branch, and runs the config's cases of one model. That cannot open the gate.
name: one model
on:
  workflow_dispatch:
    inputs:
      model:
        description: A model of acceptance.yml, or a case's name
        required: true
permissions: {}

jobs:
  accept:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 720
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: |
          python3 -m venv "$RUNNER_TEMP/build"
          "$RUNNER_TEMP/build/bin/pip" install --quiet build
          "$RUNNER_TEMP/build/bin/python" -m build
      - uses: org/train-acceptance@v1
        with:
          wheels: dist
          config: acceptance.yml
          model: ${{ inputs.model }}
