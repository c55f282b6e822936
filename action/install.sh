#!/usr/bin/env bash
# Installs the tool from this checkout into a private environment, and outputs that environment's Python.
# The job's own Python, PATH and variables stay as they are.
set -euo pipefail
source_folder=$(cd "$(dirname "$0")/.." && pwd)
lock="$source_folder/action/requirements.lock"
venv="$RUNNER_TEMP/train-acceptance-$(cksum < "$lock" | cut -d ' ' -f 1)"

fail() {
  echo "::error title=train-acceptance::$1"
  exit 3
}

make_environment() {
  for python in python3 python python3.{14,13,12,11,10}; do
    if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null &&
      "$python" -I -m venv --clear "$venv" >/dev/null 2>&1; then
      return
    fi
  done
  fail "No Python 3.10 or later with the venv module was found. Install python3-venv, or run setup-python first."
}

# A second use in one job finds the dependencies there.
if [[ ! -e $venv/complete ]]; then
  make_environment
  if [[ -n ${ACCEPT_WHEELHOUSE:-} ]]; then
    [[ -d $ACCEPT_WHEELHOUSE ]] || fail "The input 'wheelhouse' names no folder."
    ln -s "$(realpath -- "$ACCEPT_WHEELHOUSE")" "$venv/wheelhouse"
    set -- --no-index --find-links "$venv/wheelhouse"
  fi
  env -u PIP_TARGET -u PIP_PREFIX -u PIP_CONSTRAINT PIP_USER=0 "$venv/bin/python" -I -m pip install --quiet \
    --disable-pip-version-check --no-compile --no-deps --only-binary :all: --require-hashes -r "$lock" "$@" ||
    fail "The tool's dependencies could not be installed. On a host with no network, give the input 'wheelhouse'."
  touch "$venv/complete"
fi

packages=$("$venv/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
rm -rf "$packages/acceptance"
cp -R "$source_folder/acceptance" "$packages/"
echo "python=$venv/bin/python" >> "$GITHUB_OUTPUT"
