# A tag publishes the release if training with it is right. A manual run rehearses all but the upload.
# For another index than PyPI, set the repository's variables INDEX_URL and UPLOAD_URL.
name: acceptance
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      model:
        description: Only this model, whether acceptance.yml lists it or not. Leave it empty for every case.
permissions: {}

jobs:
  wheels:
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
          submodules: recursive
      # Its settings go under [tool.cibuildwheel] in pyproject.toml.
      - uses: pypa/cibuildwheel@1828c10ab37f080699c7b81cea34097c684a7074 # v4.2.0
        with:
          output-dir: wheelhouse
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: built-wheels-${{ matrix.os }}
          path: wheelhouse
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
          submodules: recursive
      - run: |
          python3 -m venv "$RUNNER_TEMP/build"
          "$RUNNER_TEMP/build/bin/pip" install --quiet uv
          "$RUNNER_TEMP/build/bin/uv" build --sdist --python 3.11
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: built-sdist
          path: dist
          if-no-files-found: error

  # The run and the gate must both see every file of the release.
  build:
    needs: [wheels, sdist]
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: built-*
          merge-multiple: true
          path: dist
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist
          path: dist
          if-no-files-found: error

  accept:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 360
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
          config: acceptance.yml
          model: ${{ inputs.model }}
          index-url: ${{ vars.INDEX_URL }}

  rehearse:
    if: github.event_name == 'workflow_dispatch'
    needs: accept
    runs-on: ubuntu-latest
    permissions:
      actions: read
      checks: read
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: dist
      - uses: org/train-acceptance/gate@v1
        with:
          rehearsal: true
          config: acceptance.yml
          model: ${{ inputs.model }}
          index-url: ${{ vars.INDEX_URL }}

  publish:
    if: github.event_name == 'push' && startsWith(github.ref, 'refs/tags/')
    needs: accept
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      actions: read # These two let the gate see a rejection in an earlier attempt.
      checks: read
      contents: read
      id-token: write # Trusted publishing. The candidate never runs in this job.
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
      - uses: org/train-acceptance/verify@v1
        with:
          index-url: ${{ vars.INDEX_URL }}
