self-hosted-runner:
  labels: [gpu]
paths:
  .github/workflows/acceptance.yml:
    # GitHub has these two, and actionlint does not know them yet.
    ignore: ['property "workflow_(repository|sha)" is not defined']
