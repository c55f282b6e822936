"""What `run` was asked to do."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from acceptance.contracts.host import Host
from acceptance.contracts.lock import SharedLock
from acceptance.contracts.run import RunRecord
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile
from acceptance.redaction import for_the_record


@dataclass(frozen=True)
class Request:
    config: ConfigFile
    host: Host
    wheels: tuple[str, ...]
    pins: tuple[str, ...]
    cases: tuple[str, ...]
    output: Path
    offline: bool
    gpu_wait: float
    fail_fast: bool
    executor: Literal["local", "slurm"] = "local"
    keep_checkpoints: bool = False
    index_url: str | None = None
    lock: SharedLock | None = None
    earlier: list[RunRecord] = field(default_factory=list)
    """The runs whose dependencies this one's are compared with."""
    resume: bool = False
    for_release: bool = True
    """Whether to look at what only the gate cares about, such as the sdists."""
    explains_failures: bool = True
    """Whether a case that fails is tried on the last release."""

    def __post_init__(self) -> None:
        if bool(self.wheels) == bool(self.pins):
            raise UsageError(
                "Name the candidates with either --wheel or --from-index.", "For example: --wheel dist"
            )

    def rerun(self, case: str) -> str:
        words = ["train-acceptance", "run", *(self.config.quick_start or ("--config", str(self.config.path)))]
        words += [word for wheel in self.wheels for word in ("--wheel", wheel)]
        words += [word for pin in self.pins for word in ("--from-index", pin)]
        words += for_the_record(["--index-url", self.index_url]) if self.index_url else []
        is_added = case == self.config.added_case
        words += ["--model", self.config.config.cases[case].model] if is_added else ["--case", case]
        words += ["--output", f"{self.output.name}-{case}", *["--offline"] * self.offline]
        words += ["--executor", self.executor] if self.executor != "local" else []
        return shlex.join(words)
