# A tag like v1.2.3 is tested, gets a GitHub release, and becomes v1.
name: release
on:
  push:
    tags: ["v1.[0-9]+.[0-9]+"]
permissions: {}
concurrency: release

jobs:
  ci:
    uses: ./.github/workflows/ci.yml
    permissions:
      contents: read

  release:
    needs: ci
    runs-on: ubuntu-latest
    environment: release
    permissions:
      contents: write # To make the release and move the tag.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: The tag must be the package's version
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" acceptance/__init__.py
      - name: Release, and move v1
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          commit=$(git rev-parse HEAD)
          references="repos/$GITHUB_REPOSITORY/git"
          if gh api --silent "$references/ref/tags/v1"; then
            gh api --method PATCH "$references/refs/tags/v1" --raw-field sha="$commit" --field force=true
          else
            gh api "$references/refs" --raw-field ref=refs/tags/v1 --raw-field sha="$commit"
          fi
