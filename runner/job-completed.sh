#!/bin/sh
# Clears what this job's runs left if they were killed, and keeps the cache under its limit.
# The runner gives hooks no time limit, and fails the job if one fails.
timeout 300 "@PYTHON@" -I -m acceptance runner clean || echo "train-acceptance could not clean up."
