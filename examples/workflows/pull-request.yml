# Trains with each pull request's wheel, on a hosted runner's CPUs. Code from forks must stay off your
# own GPU host: see docs/runner.md.
name: pull request
on: pull_request
permissions: {}
concurrency:
  group: acceptance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  accept:
    runs-on: ubuntu-latest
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
        env:
          TRAIN_ACCEPTANCE_TORCH_BACKEND: cpu # A hosted runner has no room for the CUDA build.
        with:
          wheels: dist
          model: tiny:llama
          device: cpu
          ranks: 2
