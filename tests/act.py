"""Runs workflows under act, on this machine.

The artifact and upload actions are stand-ins. So is cibuildwheel, which needs a container engine and its
images: the stand-in compiles here, and tags the first job's wheel for x86-64 and the second's for Arm.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import yaml
from uv import find_uv_bin

from tests.conftest import eventually

ROOT = Path(__file__).parents[1]
_LABELS = ("ubuntu-latest", "ubuntu-24.04-arm", "self-hosted", "gpu")
_STAND_INS = {
    "actions/upload-artifact": (
        ["name", "path", "if-no-files-found"],
        'mkdir "$ARTIFACTS/$NAME" && cp -R "$PLACE"/. "$ARTIFACTS/$NAME"',
    ),
    "actions/download-artifact": (
        ["name", "path", "pattern", "merge-multiple"],
        'shopt -s nullglob; mkdir -p "$PLACE"; '
        'for found in "$ARTIFACTS"/${PATTERN:-$NAME/.}; '
        'do cp -R "$found${MERGE_MULTIPLE:+/.}" "$PLACE"; done',
    ),
    "pypa/cibuildwheel": (
        ["output-dir"],
        'machine=x86_64; mkdir "$ARTIFACTS/../first-build" 2>/dev/null || machine=aarch64; '
        f'{find_uv_bin()} build --quiet --wheel --python {sys.executable} --out-dir "$OUTPUT_DIR"; '
        f"{find_uv_bin()} tool run wheel tags --remove "
        '--platform-tag "manylinux_2_28_$machine" "$OUTPUT_DIR"/*.whl',
    ),
    "pypa/gh-action-pypi-publish": (
        ["packages-dir", "repository-url"],
        f'{sys.executable} -m twine upload --repository-url "${{REPOSITORY_URL:?}}" '
        '-u x -p x "$PACKAGES_DIR"/*',
    ),
}


def _write_stand_in(folder, inputs, script):
    variables = {
        name.upper().replace("-", "_").replace("PATH", "PLACE"): f"${{{{ inputs.{name} }}}}"
        for name in inputs
    }
    steps = [{"shell": "bash", "env": variables, "run": script}]
    document = {
        "inputs": {name: {"default": ""} for name in inputs},
        "runs": {"using": "composite", "steps": steps},
    }
    folder.mkdir(parents=True)
    (folder / "action.yml").write_text(yaml.safe_dump(document))


class Act:
    def __init__(self, folder):
        self.folder, self.artifacts = folder, folder / "artifacts"
        self.artifacts.mkdir()
        for part in ("acceptance", "action", "gate", "verify", "plan"):
            shutil.copytree(
                ROOT / part, folder / "action" / part, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "action.yml", folder / "action")
        self._options = [f"--local-repository=org/train-acceptance@v1={folder / 'action'}"]
        example = (ROOT / "examples/compiled/workflow.yml").read_text()
        for name, (inputs, script) in _STAND_INS.items():
            _write_stand_in(folder / name, inputs, script)
            self._options.append(
                f"--local-repository={re.search(rf'{name}@[0-9a-f]{{40}}', example)[0]}={folder / name}"
            )

    def run(self, project, event, workflow, *options, payload=None, index=None):
        """Commits the project first. Its uploads go to `index`, and nowhere else."""
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "test", "--allow-empty"]):
            subprocess.run([*git, *words], cwd=project, check=True)
        subprocess.run(
            [*git, "config", "remote.origin.url", "https://github.com/org/lib"], cwd=project, check=True
        )
        (self.folder / "event.json").write_text(json.dumps(payload or {}))
        places = {"INDEX_URL": f"{index}/simple/", "UPLOAD_URL": index} if index else {}
        words = [
            *(
                "act",
                event,
                "--workflows",
                workflow,
                "--eventpath",
                self.folder / "event.json",
                *self._options,
                *options,
            ),
            *(f"--platform={label}=-self-hosted" for label in _LABELS),
            *("--action-offline-mode", "--no-cache-server", "--artifact-server-addr=127.0.0.1"),
            *(
                "--container-daemon-socket=-",
                f"--action-cache-path={self.folder / 'cache'}",
                "--secret=GITHUB_TOKEN=",
            ),
            *(f"--var={name}={value}" for name, value in places.items()),
            f"--env=ARTIFACTS={self.artifacts}",
        ]
        variables = os.environ | {"ACT_DISABLE_VERSION_CHECK": "1"}
        return subprocess.run(
            words,
            cwd=project,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def evidence(self, kind="evidence"):
        return sorted(self.artifacts.glob(f"acceptance-{kind}-*"))


@contextmanager
def pypiserver(packages):
    packages.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["run", "-i", "127.0.0.1", "-p", str(port), "-a", ".", "-P", ".", "--disable-fallback", packages]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "-m", "pypiserver", *words], stderr=subprocess.DEVNULL) as server:
        try:
            eventually(listens, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
