"""An environment that has been installed, as a process in it finds it."""

import re
import shutil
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
from acceptance.scheduling.host_faults import host_lack, unfit_host
from acceptance.scheduling.launchers import Torchrun
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.processes import Outcome, run_to_end
from acceptance.scheduling.slurm.steps import run_on_nodes
from acceptance.storage import read_regular

_CONTROL = Path(__file__).parents[1] / "probe/control.py"
_CONTROL_SECONDS = 240


@dataclass(frozen=True)
class Runtime:
    environment: Environment
    installer: Installer
    prefix: Path
    mounts: list[Mount]
    holds: list[int]
    is_torch_a_candidate: bool = False

    @property
    def can_control(self) -> bool:
        return self.provides("torch") and not self.is_torch_a_candidate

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
        numbered = serves or self.provides("vllm") or self.provides("deepspeed")
        return own | lease_variables(lease, numbered=numbered, contained=contained)

    def new_home(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.installer.folder))

    def _execute(self, home: Path, lease: Lease, timeout: float, words: list[str], nodes: int = 1) -> Outcome:
        access, variables = (
            Access([*self.mounts, *writable(self.prefix, home)], lease.gpus),
            self.variables(home, lease),
        )
        start = self.installer.sandbox.invocation(
            [self.prefix / "bin/python", *words], variables, home, access
        )
        if lease.allocation:
            return run_on_nodes(lease.allocation, start, timeout, nodes=nodes, has_gpus=bool(lease.gpus))
        return run_to_end(start, timeout, [*lease.holds, *self.holds])

    def control(self, lease: Lease, ranks: int = 1, nodes: int = 1) -> str | None:
        """Returns what goes wrong under this lease with torch alone. The environment must have it."""
        home = self.new_home()
        script = str(shutil.copy(_CONTROL, home))
        _, *start = Torchrun(nodes).command(self.prefix / "bin/python", ranks, home)
        words = [*start, script, "cuda" if lease.gpus else "cpu"]
        outcome = self._execute(home, lease, _CONTROL_SECONDS, words, nodes)
        if not outcome.exit_code:
            return None
        if outcome.timed_out:
            return f"it did not end within {_CONTROL_SECONDS} s"
        said = re.search("The control failed: (.*)", outcome.output)
        return (said[1] if said else " ".join(outcome.tail(3))).removesuffix(".")

    def python(self, home: Path, lease: Lease, timeout: float, words: list[str]) -> Outcome:
        """Raises if it fails through a fault of the host."""
        outcome = self._execute(home, lease, timeout, words)
        monitor, output = GpuMonitor(lease, self.torch_cuda), outcome.output
        if outcome.exit_code and (trouble := host_lack(output) or monitor.excuse(output, afresh=True)):
            raise RunnerError(trouble)
        if outcome.exit_code and lease.gpus and self.can_control and (fault := self.control(lease)):
            raise RunnerError(unfit_host(fault))
        return outcome
