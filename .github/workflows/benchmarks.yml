name: benchmarks
on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:
permissions: {}

jobs:
  shard:
    strategy:
      fail-fast: false
      matrix:
        benchmark: [faults, healthy, unchanged]
        shard: [1/4, 2/4, 3/4, 4/4]
        include:
          - {benchmark: troubles, shard: 1/1}
          - {benchmark: neighbours, shard: 1/1}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
    env:
      BENCHMARK: ${{ matrix.benchmark }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make room for the training stacks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11" # That of the recorded stacks.
      - run: make install
      - name: Run the shard
        shell: bash
        run: |
          .venv/bin/python -m "benchmarks.$BENCHMARK" --jobs 2 --shard "$SHARD" "$RUNNER_TEMP/results/$BENCHMARK" |
            tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: benchmarks-${{ strategy.job-index }}
          path: |
            ${{ runner.temp }}/results
            !${{ runner.temp }}/results/*/*/made
          retention-days: 14
