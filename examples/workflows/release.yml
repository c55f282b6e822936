# build → accept → gate → publish → verify → accept the public install.
# The variables INDEX_URL and UPLOAD_URL name another index than PyPI, such as TestPyPI.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}

jobs:
  build:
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
      - run: |
          python3 -m venv "$RUNNER_TEMP/build"
          "$RUNNER_TEMP/build/bin/pip" install --quiet build
          "$RUNNER_TEMP/build/bin/python" -m build
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist
          path: dist
          if-no-files-found: error
      - id: plan
        uses: org/train-acceptance/plan@v1
        with:
          wheels: dist

  accept:
    needs: build
    name: accept ${{ matrix.case }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.build.outputs.matrix) }}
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
          name: dist
          path: dist
      - uses: org/train-acceptance@v1
        env:
          # A hosted runner has no GPU, and no room for torch's CUDA build.
          TRAIN_ACCEPTANCE_TORCH_BACKEND: ${{ runner.environment == 'github-hosted' && 'cpu' || '' }}
        with:
          wheels: dist
          cases: ${{ matrix.case }}
          index-url: ${{ vars.INDEX_URL }}
          lock: ${{ needs.build.outputs.lock }}

  publish:
    needs: accept
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      actions: read # These two let the gate see a rejection in an earlier attempt.
      checks: read
      contents: read
      id-token: write # Trusted publishing. The candidate never runs in this job.
    outputs:
      pins: ${{ steps.verify.outputs.pins }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: dist
      - id: gate
        uses: org/train-acceptance/gate@v1
        with:
          index-url: ${{ vars.INDEX_URL }}
      - if: steps.gate.outputs.status == 'passed' && steps.gate.outputs.pending != '0'
        uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
        with:
          packages-dir: ${{ steps.gate.outputs.staged }}
          repository-url: ${{ vars.UPLOAD_URL }}
      - id: verify
        uses: org/train-acceptance/verify@v1
        with:
          index-url: ${{ vars.INDEX_URL }}

  accept-public:
    needs: [build, publish]
    name: public ${{ matrix.case }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.build.outputs.matrix) }}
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
          pattern: acceptance-evidence-*
          path: candidate-evidence
      - uses: org/train-acceptance@v1
        env:
          # A hosted runner has no GPU, and no room for torch's CUDA build.
          TRAIN_ACCEPTANCE_TORCH_BACKEND: ${{ runner.environment == 'github-hosted' && 'cpu' || '' }}
        with:
          from-index: ${{ needs.publish.outputs.pins }}
          index-url: ${{ vars.INDEX_URL }}
          cases: ${{ matrix.case }}
          compare-with: candidate-evidence
