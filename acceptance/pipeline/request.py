"""What `run` was asked to do."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from acceptance.contracts.host import Host
from acceptance.planning.config_file import ConfigFile


@dataclass(frozen=True)
class Request:
    config: ConfigFile
    host: Host
    wheels: tuple[str, ...]
    pins: tuple[str, ...]
    cases: tuple[str, ...]
    output: Path
    offline: bool
    keep_checkpoints: bool
    gpu_wait: float
    fail_fast: bool

    def rerun(self, case: str) -> str:
        words = ["train-acceptance", "run", "--config", str(self.config.path)]
        words += [word for wheel in self.wheels for word in ("--wheel", wheel)]
        words += [word for pin in self.pins for word in ("--from-index", pin)]
        words += ["--case", case, "--output", f"{self.output}-{case}", *["--offline"] * self.offline]
        return shlex.join(words)
