#!/bin/sh
# Starts the runner for one job, with the config that `runner register` has just left.
set -eu
cd "@RUNNER@"

# The variable keeps it off the command line, and the runner withholds it from jobs.
ACTIONS_RUNNER_INPUT_JITCONFIG=$(cat "@STATE@/jitconfig")
export ACTIONS_RUNNER_INPUT_JITCONFIG
: > "@STATE@/jitconfig"

# Nothing else wipes the last job's checkout. Some tools leave folders read-only.
if [ -d _work ]; then
  chmod -R u+rwX _work/ || true
  rm -rf _work || echo "Some of the last job's files belong to another user, and remain." >&2
fi

# A newer runner prefers these to the config that it is given, and they are of a registration that is gone.
rm -f .credentials_migrated .runner_migrated

# Rootless Podman needs it, and a system service is not given it.
runtime="/run/user/$(id -u)"
if [ -d "$runtime" ]; then
  export XDG_RUNTIME_DIR="$runtime"
fi

# The proxy of the host settings, for the runner and its jobs.
proxy=$("@PYTHON@" -I -m acceptance runner variables)
eval "$proxy"

exec ./run.sh
