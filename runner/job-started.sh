#!/bin/sh
# Makes room, and clears what is left if the last job was killed before its own hook ran.
# The runner gives hooks no time limit, and fails the job if one fails.
timeout 300 "@PYTHON@" -I -m acceptance runner clean || echo "train-acceptance could not clean up."
