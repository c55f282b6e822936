"""The container sandbox."""

import csv
import io
import os
import secrets
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from acceptance.contracts.config import Container
from acceptance.environment.engine import Engine
from acceptance.environment.mounts import Mount
from acceptance.environment.sandbox import Access, Sandbox, readable
from acceptance.scheduling.processes import Invocation

_CONFINED = (
    "--no-healthcheck",  # An inference image's check would take GPU memory, or restart a healthy job.
    "--entrypoint=",
    "--init",
    "--cap-drop=ALL",
    "--security-opt=no-new-privileges",
    "--security-opt=label=disable",  # Under SELinux the alternative is to relabel the user's model folders.
    "--read-only",
    "--tmpfs=/tmp:rw,exec,mode=1777",
    "--log-driver=none",
    "--pull=never",
    "--rm",
)
_UNSET = "unset PYTHONPATH PYTHONHOME PYTHON_EXEC"


def image_cache(cache: Path, image: str) -> Path:
    """What uv builds or finds in one image is of no use in another."""
    return cache / "containers" / image


def _mount_option(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields if mount.writable else [*fields, "readonly"])
    return f"--mount={line.getvalue()}"


def _start_script(variables: Mapping[str, str]) -> str:
    """A file, since a command line or `inspect` would show the values. The image's PATH follows ours."""
    lines = [
        f"export {name}={shlex.quote(value)}" + (':"$PATH"' if name == "PATH" else "")
        for name, value in variables.items()
        if name.isidentifier()
    ]
    return "\n".join([_UNSET, *lines, 'exec "$@"', ""])


class ContainerSandbox(Sandbox):
    image: str

    def __init__(self, engine: Engine, container: Container, run: str, scratch: Path, *, pull: bool) -> None:
        self._engine, self._container, self._run, self._scratch = engine, container, run, scratch
        self.image = engine.image_id(container.image, pull=pull)

    def invocation(
        self, words: Sequence[str | Path], variables: Mapping[str, str], cwd: Path, access: Access
    ) -> Invocation:
        engine, name = self._engine, f"train-acceptance-{self._run}-{secrets.token_hex(4)}"
        script = self._scratch / f"{name}.sh"
        script.write_bytes(os.fsencode(_start_script(variables)))
        pythons = image_cache(engine.cache, self.image) / "python"
        # Of two mounts at one place, the caller's stands.
        mounts = {mount.target: mount for mount in (*readable([script, pythons]), *access.mounts)}
        network = engine.settings.install_network if access.network else "none"
        command = [
            *(*engine.command, "run", f"--name={name}", *engine.labels(self._run), *_CONFINED),
            # Its default of 2048 counts threads, of which eight ranks with their loaders have more.
            *("--http-proxy=false", "--pids-limit=-1") * engine.is_podman,
            *engine.user_options(),
            *engine.gpu_options(list(access.gpus)),
            # gloo looks up the host's own name.
            *(f"--network={network}", *["--hostname=localhost"] * (network == "none")),
            f"--shm-size={int(self._container.shm_size)}",
            *map(_mount_option, mounts.values()),
            f"--workdir={cwd}",
            *engine.settings.options,
            *(self.image, "/bin/sh", str(script), *map(str, words)),
        ]
        return Invocation(command, os.environ, cwd, engine.removal(name))
