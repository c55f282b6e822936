# A release can break while it stands still, when a dependency moves. This trains the latest one with the newest
# dependencies. If it fails, the summary names the dependency, found by bisecting against the last night that passed.
name: nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
permissions: {}

jobs:
  look-up:
    runs-on: ubuntu-latest
    permissions:
      actions: write
    outputs:
      passed: ${{ steps.find.outputs.passed }}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - id: find
        run: |
          passed=$(gh run list --repo "$GITHUB_REPOSITORY" --workflow "$GITHUB_WORKFLOW" --status success \
            --limit 1 --json databaseId --jq '.[].databaseId')
          echo "passed=$passed" >> "$GITHUB_OUTPUT"
      # GitHub disables a public repository's schedule after 60 idle days. Enabling it starts them anew.
      - if: github.event_name == 'schedule'
        run: |
          file=${GITHUB_WORKFLOW_REF%@*}
          gh api --method PUT "repos/$GITHUB_REPOSITORY/actions/workflows/${file##*/}/enable"

  accept:
    needs: look-up
    runs-on: [self-hosted, gpu]
    timeout-minutes: 720
    permissions:
      actions: read
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - if: needs.look-up.outputs.passed != ''
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        continue-on-error: true # Artifacts expire.
        with:
          pattern: acceptance-index-*
          path: last-pass
          run-id: ${{ needs.look-up.outputs.passed }}
          github-token: ${{ github.token }}
      - uses: org/train-acceptance@v1
        with:
          from-index: your-project@latest # The newest that fits the config's Python.
          gpu-wait: 4h
          compare-with: ${{ hashFiles('last-pass/**/run.json') && 'last-pass' || '' }}
          blame: true
