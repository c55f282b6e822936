"""Podman or Docker, and where the two differ."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from acceptance.contracts.host import Containers
from acceptance.errors import RunnerError
from acceptance.scheduling.processes import Invocation, Outcome, run_to_end

_ANSWER_SECONDS = 120
_RUN_LABEL, _OWNER_LABEL = "train-acceptance.run", "train-acceptance.owner"
CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
TOOLKIT_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")


def _holds(path: Path, pattern: str) -> bool:
    with suppress(OSError):
        return bool(re.search(pattern, path.read_text(encoding="utf-8", errors="replace")))
    return False


@dataclass(frozen=True)
class Engine:
    command: list[str]
    settings: Containers
    cache: Path
    version: str = ""
    rootless: bool = False
    runtime: str = ""

    @property
    def is_podman(self) -> bool:
        """`docker` can be Podman under another name."""
        return "podman" in self.version.lower()

    def ask(self, *words: str, timeout: float | None = _ANSWER_SECONDS) -> Outcome:
        return run_to_end(Invocation([*self.command, *words], os.environ, self.cache), timeout)

    def answer(self, *words: str) -> str:
        """The last line, since warnings come before it."""
        outcome = self.ask(*words)
        if outcome.exit_code:
            raise RunnerError(
                f"'{self.command[0]} {words[0]}' failed: {' '.join(outcome.tail(2)) or 'it did not answer'}",
                "Start the engine and let this user use it, or set containers.engine in the host settings.",
            )
        return "".join(outcome.output.strip().splitlines()[-1:])

    def image_id(self, image: str, *, pull: bool) -> str:
        inspect = ("image", "inspect", "--format", "{{.Id}}", image)
        if self.ask(*inspect).exit_code:
            if not pull or "@" not in image:
                raise RunnerError(f"The image {image} is not on this machine.", "Pull, load or build it.")
            if (outcome := self.ask("pull", "--quiet", image, timeout=None)).exit_code:
                raise RunnerError(
                    f"The image {image} could not be pulled: {' '.join(outcome.tail(2))}",
                    "Check its name, and that the engine is logged in to its registry.",
                )
        return self.answer(*inspect).removeprefix("sha256:")

    def user_options(self) -> list[str]:
        """Whatever user the image names, files are left as ours."""
        if self.rootless and not self.is_podman:
            return ["--user=0:0"]  # Rootless Docker maps root to us.
        # A model's folder is often open to a group only.
        groups = (
            ["keep-groups"] * (self.runtime == "crun") if self.rootless else list(map(str, os.getgroups()))
        )
        identity = [f"--user={os.getuid()}:{os.getgid()}", *["--userns=keep-id"] * self.rootless]
        return [*identity, *(f"--group-add={group}" for group in groups)]

    @property
    def _uses_cdi(self) -> bool:
        return (self.settings.gpu_access or ("cdi" if self.is_podman else "gpus")) == "cdi"

    @property
    def gpu_obstacle(self) -> RunnerError | None:
        """Why, with the NVIDIA Container Toolkit as it is set up, no container would get a GPU."""
        version = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        specs = (path for folder in CDI_FOLDERS for path in folder.glob("nvidia*"))
        if self.is_podman and version < (5, 1) and any(_holds(path, "additionalGids") for path in specs):
            return RunnerError(
                f"{self.version} cannot read the CDI file that the NVIDIA Container Toolkit wrote.",
                "Use Podman 5.1 or Docker, or write the file again with "
                "'nvidia-ctk cdi generate --feature-flag no-additional-gids-for-device-nodes'.",
            )
        own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", *TOOLKIT_CONFIG.parts[-2:])
        without_cgroups = any(
            _holds(path, r"(?m)^\s*no-cgroups\s*=\s*true") for path in (TOOLKIT_CONFIG, own)
        )
        if self.rootless and not self._uses_cdi and TOOLKIT_CONFIG.exists() and not without_cgroups:
            return RunnerError(
                "A rootless engine gets no GPU while the NVIDIA Container Toolkit sets up cgroups.",
                "Run 'nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place', "
                "or set containers.gpu-access to cdi.",
            )
        return None

    def gpu_options(self, uuids: list[str]) -> list[str]:
        if uuids and (obstacle := self.gpu_obstacle):
            raise obstacle
        if uuids and not self._uses_cdi:
            return ["--gpus", f'"device={",".join(uuids)}"']  # Docker reads it as CSV.
        # CUDA images set this variable to "all", which NVIDIA's runtime obeys where it is the default.
        return ["--env=NVIDIA_VISIBLE_DEVICES=void", *(f"--device=nvidia.com/gpu={uuid}" for uuid in uuids)]

    def removal(self, name: str) -> list[str]:
        return [*self.command, "rm", "--force", "--volumes", *["--time=0"] * self.is_podman, name]

    @property
    def _owner(self) -> str:
        """Only the runs of one cache folder can tell whether each other lives."""
        place = f"{os.uname().nodename}:{os.getuid()}:{self.cache}"
        return hashlib.sha256(os.fsencode(place)).hexdigest()[:16]

    def labels(self, run: str) -> list[str]:
        return [f"--label={_OWNER_LABEL}={self._owner}", f"--label={_RUN_LABEL}={run}"]

    def own_containers(self) -> dict[str, str]:
        """The run of each container that was started from this cache folder, by its name."""
        listing = self.ask(
            "ps", "--all", f"--filter=label={_OWNER_LABEL}={self._owner}", "--format={{.Names}}"
        )
        names = [line for line in listing.output.split() if line.startswith("train-acceptance-")]
        return {name: name.split("-")[2] for name in names}


def _examined(command: list[str], settings: Containers, cache: Path) -> Engine:
    engine = Engine(command, settings, cache, Engine(command, settings, cache).answer("--version"))
    if not engine.is_podman:
        return replace(engine, rootless="rootless" in engine.answer("info", "--format={{.SecurityOptions}}"))
    answer = engine.answer("info", "--format={{.Host.Security.Rootless}} {{.Host.OCIRuntime.Name}}")
    return replace(engine, rootless=answer.startswith("true"), runtime=answer.rpartition(" ")[2])


def find_engine(settings: Containers, cache: Path) -> Engine:
    """Podman, unless it cannot give out this host's GPUs and Docker is there."""
    choices = [settings.engine] if settings.engine else [["podman"], ["docker"]]
    present = [choice for choice in choices if shutil.which(choice[0])]
    if not present:
        raise RunnerError(
            f"There is no {' or '.join(choice[0] for choice in choices)} on this machine.",
            "Install Podman or Docker, or remove 'container' from the config.",
        )
    cache.mkdir(parents=True, exist_ok=True)
    engine = _examined(present[0], settings, cache)
    for other in present[1:] if engine.gpu_obstacle else ():
        with suppress(RunnerError):
            if not (second := _examined(other, settings, cache)).gpu_obstacle:
                return second
    return engine
