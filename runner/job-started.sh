#!/bin/sh
# For `runner status`.
echo "${GITHUB_JOB:-a job} of ${GITHUB_SERVER_URL:-}/${GITHUB_REPOSITORY:-}/actions/runs/${GITHUB_RUN_ID:-}" |
  tee "@STATE@/job" > /dev/null || true

# Makes room, and clears what is left if the last job was killed before its own hook ran.
# The runner gives hooks no time limit, and fails the job if one fails.
timeout 300 "@PYTHON@" -I -m acceptance runner clean || echo "train-acceptance could not clean up."
