"""An environment that has been installed, as a process in it finds it."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from acceptance.contracts.config import Environment
from acceptance.environment.installer import Installer
from acceptance.environment.mounts import Mount
from acceptance.environment.provenance import site_packages
from acceptance.environment.sandbox import Access, writable
from acceptance.environment.variables import job_variables, lease_variables
from acceptance.errors import RunnerError
from acceptance.scheduling.gpu_monitor import GpuMonitor
from acceptance.scheduling.host_faults import host_lack
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.processes import Outcome, run_to_end
from acceptance.storage import read_regular


@dataclass(frozen=True)
class Runtime:
    environment: Environment
    installer: Installer
    prefix: Path
    mounts: list[Mount]
    holds: list[int]

    def provides(self, module: str) -> bool:
        top, base = site_packages(self.prefix) / module.partition(".")[0], self.installer.base
        inherited = base is not None and any(top.name in package.modules for package in base.packages)
        return inherited or top.is_dir() or top.with_suffix(".py").is_file()

    @property
    def torch_cuda(self) -> int | None:
        """The major version of CUDA that torch is built for."""
        base = None if self.environment.container else self.installer.base
        for site in (site_packages(self.prefix), *map(Path, base.folders if base else ())):
            with suppress(OSError):
                match = re.search(rb"(?m)^cuda\b.*['\"](\d+)\.", read_regular(site / "torch/version.py"))
                return int(match[1]) if match else None
        return None

    def variables(self, home: Path, lease: Lease, *, serves: bool = False) -> dict[str, str]:
        base, contained = self.installer.base, bool(self.environment.container)
        own = job_variables(self.environment, self.prefix, home, base.programs if base else None)
        return own | lease_variables(lease, numbered=serves or self.provides("vllm"), contained=contained)

    def new_home(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.installer.folder))

    def python(self, home: Path, lease: Lease, timeout: float, words: list[str]) -> Outcome:
        """Raises if it fails through a fault of the host."""
        access, variables = (
            Access([*self.mounts, *writable(self.prefix, home)], lease.gpus),
            self.variables(home, lease),
        )
        start = self.installer.sandbox.invocation(
            [self.prefix / "bin/python", *words], variables, home, access
        )
        outcome = run_to_end(start, timeout, [*lease.holds, *self.holds])
        monitor, output = GpuMonitor(lease, self.torch_cuda), outcome.output
        if outcome.exit_code and (trouble := host_lack(output) or monitor.excuse(output, afresh=True)):
            raise RunnerError(trouble)
        return outcome
