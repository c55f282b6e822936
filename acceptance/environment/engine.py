"""Podman or Docker, and where the two differ."""

import hashlib
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from acceptance.contracts.host import Containers
from acceptance.errors import RunnerError
from acceptance.scheduling.processes import Invocation, Outcome, run_to_end

_ANSWER_SECONDS = 120
_RUN_LABEL, _OWNER_LABEL = "train-acceptance.run", "train-acceptance.owner"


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

    def gpu_options(self, uuids: list[str]) -> list[str]:
        if uuids and (self.settings.gpu_access or ("cdi" if self.is_podman else "gpus")) == "gpus":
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


def find_engine(settings: Containers, cache: Path) -> Engine:
    choices = [settings.engine] if settings.engine else [["podman"], ["docker"]]
    command = next((choice for choice in choices if shutil.which(choice[0])), None)
    if command is None:
        raise RunnerError(
            f"There is no {' or '.join(choice[0] for choice in choices)} on this machine.",
            "Install Podman or Docker, or remove 'container' from the config.",
        )
    cache.mkdir(parents=True, exist_ok=True)
    engine = Engine(command, settings, cache, Engine(command, settings, cache).answer("--version"))
    if not engine.is_podman:
        return replace(engine, rootless="rootless" in engine.answer("info", "--format={{.SecurityOptions}}"))
    answer = engine.answer("info", "--format={{.Host.Security.Rootless}} {{.Host.OCIRuntime.Name}}")
    return replace(engine, rootless=answer.startswith("true"), runtime=answer.rpartition(" ")[2])
