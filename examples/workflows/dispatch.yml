# Builds the chosen branch, trains one model with the config's pins, and rehearses the gate. It uploads nothing.
name: one model
on:
  workflow_dispatch:
    inputs:
      model:
        description: A model, whether acceptance.yml lists it or not, or a case's name
        required: true
permissions: {}

jobs:
  accept:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 720
    permissions:
      actions: read # These two let the gate see a rejection in an earlier attempt.
      checks: read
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
      - uses: org/train-acceptance/gate@v1
        with:
          rehearsal: true
          config: acceptance.yml
          model: ${{ inputs.model }}
          index-url: ${{ vars.INDEX_URL }}
