name: ci
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions: {}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        marks: [not slow, slow]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make room for the training stacks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11" # That of the recorded stacks.
      - run: .ci/run
        env:
          MARKS: ${{ matrix.marks }}

  action:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: |
          python3 -m pip download --no-deps --dest dist peft==0.22.0
          python3 -m pip download --no-deps --dest dist --no-binary peft peft==0.22.0
      - uses: ./
        env:
          TRAIN_ACCEPTANCE_TORCH_BACKEND: cpu
        with:
          wheels: dist
          model: tiny:llama
          device: cpu
          ranks: 2
      - uses: ./gate
        with:
          model: tiny:llama
          device: cpu
          ranks: 2
      - uses: ./verify
