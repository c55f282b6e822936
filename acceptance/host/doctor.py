"""`doctor`: is this host fit to run the cases? Each examination tries the real thing."""

import os
import secrets
import shutil
import stat
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from acceptance.cache import cache_folder
from acceptance.contracts.config import Case, Config, Container, Environment
from acceptance.contracts.host import Host
from acceptance.environment.container import ContainerSandbox
from acceptance.environment.engine import find_engine
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.sandbox import Access, writable
from acceptance.errors import AcceptanceError, RunnerError, describe_os_error
from acceptance.host.findings import Examination, Finding
from acceptance.host.trial import LEAST_SHARED_MEMORY, Trial, examine_cluster
from acceptance.pipeline.workspace import workspace
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.models import model_source, provide_model
from acceptance.redaction import Redactor
from acceptance.scheduling.host_faults import DEFAULT_CUDA, SHARED_MEMORY, is_older
from acceptance.scheduling.inventory import driver, driver_version, inventory
from acceptance.scheduling.leases import Applicant
from acceptance.scheduling.lock_folder import LockFolder
from acceptance.scheduling.needs import Want, ensure_disk, ensure_possible, gibibytes
from acceptance.scheduling.processes import run_to_end
from acceptance.scheduling.slurm.client import ask
from acceptance.scheduling.slurm.queueing import ensure_fit_for_slurm, request_for

_LEAST_DISK = 20 * 2**30
_Examination = tuple[str, Callable[[], Iterator[Finding]], bool]
"""Its topic, itself, and whether the cases depend on it."""


class Doctor:
    _scratch: Path

    def __init__(
        self,
        config: ConfigFile | None,
        host: Host,
        redact: Redactor,
        *,
        offline: bool,
        on_slurm: bool,
        gpu_wait: float,
    ) -> None:
        self._config = config or ConfigFile(Path(), Config.model_construct(cases={}))
        self._host, self._redact, self._offline = host, redact, offline
        self._cases = self._config.select()
        self._planned = {name: plan_case(name, case, self._config) for name, case in self._cases.items()}
        self._run = secrets.token_hex(8)
        self._gpus: list[str] = []
        self._on_slurm = on_slurm
        self._applicant = Applicant(self._run, host.gpus, gpu_wait)

    def _driver(self) -> Iterator[Finding]:
        with driver():
            gpus, version = inventory(self._host.gpus), driver_version()
        if not gpus:
            raise RunnerError(f"Driver {version} shows no GPU.", "Check CUDA_VISIBLE_DEVICES.")
        self._gpus = [gpu.uuid for gpu in gpus if not gpu.unusable]
        kinds = sorted({f"{gpu.name or 'GPU'} with {gibibytes(gpu.total)}" for gpu in gpus if gpu.total})
        yield Finding.ok(
            f"Driver {version}; {len(self._gpus)} of {len(gpus)} GPU(s) usable. {', '.join(kinds)}"
        )
        if is_older(version, DEFAULT_CUDA):
            yield Finding(
                status="warning",
                message=f"Driver {version} is too old for CUDA {DEFAULT_CUDA}, the default of torch.",
                fix="Update it, or set 'torch-backend' to an older build, or to auto.",
            )
        for gpu in (gpu for gpu in gpus if gpu.unusable):
            cause, _, fix = str(gpu.unusable).partition("; ")
            status = "warning" if self._gpus else "problem"
            yield Finding(
                status=status, message=f"GPU {gpu.index}: {cause}.", fix=f"{fix[:1].upper()}{fix[1:]}."
            )

    def _sandbox(self, container: Container) -> ContainerSandbox:
        engine = find_engine(self._host.containers, cache_folder())
        return ContainerSandbox(engine, container, self._run, self._scratch, pull=not self._offline)

    def _engine(self) -> Iterator[Finding]:
        engine = find_engine(self._host.containers, cache_folder())
        yield Finding.ok(f"{engine.version}, {'rootless' if engine.rootless else 'with root'}.")

    def _image(self, container: Container, on_gpu: bool) -> Iterator[Finding]:
        access = Access(writable(self._scratch), self._gpus[:1] if on_gpu else ())
        start = self._sandbox(container).invocation(["/bin/sh", "-c", ":"], {}, self._scratch, access)
        try:
            said = " ".join(outcome.tail(2)) if (outcome := run_to_end(start, 120)).exit_code else None
        except RunnerError as error:
            said = error.problem
        if said is not None:
            raise RunnerError(
                f"{container.image} does not start. {said}",
                "It needs /bin/sh. For GPUs, run 'nvidia-ctk cdi generate', "
                "or see 'containers' in the host settings.",
            )
        yield Finding.ok(f"{container.image} starts{', with a GPU' if access.gpus else ''}.")

    def _shared_memory(self) -> Iterator[Finding]:
        if (free := shutil.disk_usage(SHARED_MEMORY).free) < LEAST_SHARED_MEMORY:
            raise RunnerError(
                f"{SHARED_MEMORY} has {gibibytes(free)} free, too little for NCCL and data loaders.",
                "Remount it larger. In a container or pod, set --shm-size or mount a memory-backed emptyDir.",
            )
        yield Finding.ok(f"{SHARED_MEMORY} has {gibibytes(free)} free.")

    def _compiler(self) -> Iterator[Finding]:
        compiler = shutil.which("gcc") or shutil.which("clang")
        if not compiler or not Path(sysconfig.get_path("include"), "Python.h").is_file():
            lacking = "Python's headers are" if compiler else "A C compiler is"
            raise RunnerError(f"{lacking} missing, which Triton needs.", "Install gcc and python3-dev.")
        yield Finding.ok(f"{compiler} and Python's headers are there for Triton.")

    def _disk(self) -> Iterator[Finding]:
        free = shutil.disk_usage(cache_folder()).free
        message = f"{cache_folder()} has {gibibytes(free)} free."
        fix = "A CUDA stack takes about 16 GB. Free some space, or move TRAIN_ACCEPTANCE_CACHE."
        yield (
            Finding.ok(message)
            if free >= _LEAST_DISK
            else Finding(status="warning", message=message, fix=fix)
        )

    def _locks(self) -> Iterator[Finding]:
        folder = LockFolder()
        folder.prepare()
        if (mode := stat.S_IMODE(folder.path.stat().st_mode)) & 0o1777 == 0o777:
            yield Finding.ok(f"{folder.path} is open to all users.")
        else:
            message = f"{folder.path} has mode {mode:04o}, so some users cannot lease GPUs."
            yield Finding(status="warning", message=message, fix=f"chmod 0777 {folder.path}")

    def _installer(self, environment: Environment) -> Installer:
        folder, sandbox = self._scratch / secrets.token_hex(4), environment.container
        return Installer(
            *(environment, self._config, cache_folder(), folder, self._redact),
            offline=self._offline,
            sandbox=self._sandbox(sandbox) if sandbox else None,
        )

    def _index(self, environment: Environment) -> Iterator[Finding]:
        installer = self._installer(environment)
        installer.variables["UV_NO_CACHE"] = str(not self._offline).lower()  # Or the cache would answer.
        try:
            (found,) = installer.resolve(["packaging"], deps=False)
        except InstallError as error:
            raise RunnerError(
                f"A common package is not served: {error}", "Check the index settings."
            ) from None
        yield Finding.ok(f"uv finds packaging {found.package.version} for Python {installer.python}.")

    def _model(self, name: str, case: Case) -> Iterator[Finding]:
        source, folder = model_source(name, case.model, self._config, self._host.models), self._scratch / name
        folder.mkdir()
        _, facts = provide_model(source, self._planned[name].settings, folder, offline=self._offline)
        yield Finding.ok(f"{case.model} is ready, at revision {facts.revision[:12]}.")

    def _needs(self, case: Case) -> Iterator[Finding]:
        if self._on_slurm:
            ensure_fit_for_slurm(case)
            ask("sbatch", "--test-only", *request_for(Want.of(case), self._host.slurm), "--wrap=true")
        else:
            ensure_possible(Want.of(case), self._host.gpus)
        ensure_disk(case.needs.disk, self._scratch)
        place = "cluster" if self._on_slurm else "host"
        yield Finding.ok(f"The {place} has what {case.ranks} {case.device} rank(s) need.")

    def _torch(self) -> Iterator[Finding]:
        """With each environment, on the largest of its cases. Without cases, on two GPUs if there are."""
        wants = [(case.environment, Want.of(case)) for case in self._cases.values()]
        ranks = max(min(len(self._gpus), 2), 1)
        largest = {
            (environment.model_dump_json(), bool(want.gpus)): (environment, want)
            for environment, want in sorted(wants, key=lambda pair: (pair[1].nodes, pair[1].ranks))
        }
        for environment, want in largest.values() or [(Environment(), Want(ranks, ranks=ranks))]:
            if self._on_slurm or (want.nodes == 1 and 0 < want.gpus <= len(self._gpus)):
                cluster = self._host.slurm if self._on_slurm else None
                yield from Trial(environment, self._installer(environment), self._applicant, cluster).examine(
                    want
                )

    def _of_this_machine(self) -> Iterator[_Examination]:
        cases = self._cases.values()
        on_gpus = not cases or any(case.device == "cuda" for case in cases)
        images = {
            c.environment.container.image: c.environment.container for c in cases if c.environment.container
        }
        yield "driver", self._driver, on_gpus
        yield "engine", self._engine, bool(images)
        yield from (
            ("engine", partial(self._image, container, on_gpus), True) for container in images.values()
        )
        yield (
            "shared memory",
            self._shared_memory,
            on_gpus and not (cases and all(c.environment.container for c in cases)),
        )
        yield "compiler", self._compiler, False
        yield "lock folder", self._locks, on_gpus

    def _examinations(self) -> Iterator[_Examination]:
        environments = {case.environment.model_dump_json(): case.environment for case in self._cases.values()}
        if self._on_slurm:
            yield "slurm", partial(examine_cluster, self._host.slurm), True
        else:
            yield from self._of_this_machine()
        yield "disk", self._disk, True
        yield from (
            ("index", partial(self._index, entry), True) for entry in environments.values() or [Environment()]
        )
        for name, case in {case.model: (name, case) for name, case in self._cases.items()}.values():
            yield "models", partial(self._model, name, case), True
        yield from ((f"case {name}", partial(self._needs, case), True) for name, case in self._cases.items())
        yield "trial", self._torch, True

    def _findings(self, on_topic: Callable[[str], None]) -> Iterator[Finding]:
        for topic, examine, needed in self._examinations():
            on_topic(topic)
            found: list[Finding] = []
            try:
                found.extend(examine())
            except (AcceptanceError, OSError) as cause:
                error = (
                    RunnerError(str(cause), describe_os_error(cause)) if isinstance(cause, OSError) else cause
                )
                found.append(Finding(status="problem", message=error.problem, fix=error.fix))
            for finding in found:
                finding.topic, finding.message = topic, self._redact(finding.message.strip())
                finding.status = "warning" if finding.status == "problem" and not needed else finding.status
            yield from found

    def examine(self, on_topic: Callable[[str], None]) -> Examination:
        with workspace(self._run) as self._scratch:
            findings = list(self._findings(on_topic))
        system = os.uname()
        machine = f"{system.sysname} {system.release} on {system.machine}, {os.cpu_count()} cores"
        return Examination.of(
            system.nodename, f"{machine}, {gibibytes(psutil.virtual_memory().total)}", findings
        )
