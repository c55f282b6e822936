# A release can break while it stands still, when a dependency moves. This trains with the latest one.
name: nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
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
      - id: latest
        env:
          PROJECT: your-project
        run: |
          version=$(python3 -m pip index versions "$PROJECT" | sed -n '1s/.*(\(.*\))/\1/p')
          echo "pin=$PROJECT==$version" >> "$GITHUB_OUTPUT"
      - uses: org/train-acceptance@v1
        with:
          from-index: ${{ steps.latest.outputs.pin }}
          gpu-wait: 4h
