"""For `doctor`: takes what a case would be given, here or on a cluster, and tries torch alone on it."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from packaging.requirements import Requirement

from acceptance.contracts.config import Environment
from acceptance.contracts.host import Slurm
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.runtime import Runtime
from acceptance.environment.store import CachedEnvironment
from acceptance.errors import BusyError, RunnerError
from acceptance.host.findings import Finding
from acceptance.scheduling.host_faults import SHARED_MEMORY
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want, gibibytes
from acceptance.scheduling.slurm import client
from acceptance.scheduling.slurm.allocation import Allocation
from acceptance.scheduling.slurm.queueing import allocate

LEAST_SHARED_MEMORY = 2**30
_SERVING = ("idle", "mixed", "allocated", "completing", "planned")


def examine_cluster(settings: Slurm) -> Iterator[Finding]:
    client.ensure_installed()
    chosen = [f"--partition={settings.partition}"] if settings.partition else []
    lines = client.ask("sinfo", "--noheader", "--Node", "--format=%N %T", *chosen).splitlines()
    states = dict(line.split() for line in lines)
    # A sign after the state says more of it, and * that the node does not answer.
    up = [name for name, state in states.items() if re.sub(r"[~#%+-]$", "", state) in _SERVING]
    if not up:
        where = f"partition {settings.partition}" if settings.partition else "the cluster"
        raise RunnerError(f"No node of {where} is up.", "See sinfo, and 'slurm' in the host settings.")
    yield Finding.ok(
        f"{client.ask('sinfo', '--version').strip()}; {len(up)} of {len(states)} node(s) are up."
    )


def _examine_nodes(allocation: Allocation, want: Want) -> Iterator[Finding]:
    names = ", ".join(node.name for node in allocation.nodes)
    models = ", ".join(sorted({node.gpu_model for node in allocation.nodes if node.gpu_model}))
    gpus = f", and show {want.gpus} GPU(s): {models}" if want.gpus else ""
    yield Finding.ok(f"Slurm gave {names}. They see the cache folder, run its Python{gpus}.")
    if want.gpus and allocation.least_shared_memory < LEAST_SHARED_MEMORY:
        free = gibibytes(allocation.least_shared_memory)
        message = f"A node's {SHARED_MEMORY} has {free} free, too little for NCCL and data loaders."
        yield Finding(status="problem", message=message, fix="Remount it larger.")


@dataclass(frozen=True)
class Trial:
    environment: Environment
    installer: Installer
    applicant: Applicant
    cluster: Slurm | None

    def _with_torch(self, borrowed: ExitStack) -> Runtime:
        stated = [line for line in self.environment.requirements if Requirement(line).name.lower() == "torch"]
        locked = self.installer.resolve(stated or ["torch"])
        cached = CachedEnvironment(self.installer, [one for one in locked if not one.package.inherited])
        borrowed.callback(cached.give_back, tidy=False)
        if base := self.installer.base:
            base.attach(cached.prefix, {one.package.name for one in locked if one.package.inherited})
        return Runtime(self.environment, self.installer, cached.prefix, [], [cached.hold])

    def _asking(self, want: Want, runtime: Runtime) -> AbstractContextManager[Lease]:
        if self.cluster is None:
            return lease(self.applicant, "doctor", want, lambda _stage: None)
        python = runtime.prefix / "bin/python"
        return allocate(self.applicant, self.cluster, want, python, runtime.new_home(), lambda _stage: None)

    def _findings(self, want: Want, held: ExitStack) -> Iterator[Finding]:
        try:
            runtime = self._with_torch(held)
        except (InstallError, RunnerError) as error:
            message = f"torch could not be installed, so it was not tried: {error}"
            yield Finding(status="warning", message=message, fix="Name a build of it in 'requirements'.")
            if self.cluster is None:
                return
            runtime = Runtime(self.environment, self.installer, self.installer.interpreter.parents[1], [], [])
        granted = held.enter_context(self._asking(want, runtime))
        if granted.allocation:
            yield from _examine_nodes(granted.allocation, want)
        if not runtime.can_control:
            return
        where = f"{want.ranks} {'GPU' if want.gpus else 'CPU rank'}(s) of {want.nodes} node(s)"
        if fault := runtime.control(granted, want.ranks, want.nodes):
            raise RunnerError(
                f"torch alone fails on {where}: {fault}.",
                "Check the driver, the build of torch, and the variables of NCCL or gloo.",
            )
        yield Finding.ok(f"torch computes and all-reduces on {where}.")

    def examine(self, want: Want) -> Iterator[Finding]:
        with ExitStack() as held:
            try:
                yield from self._findings(want, held)
            except BusyError as error:
                yield Finding(status="warning", message=f"Nothing was tried. {error.problem}", fix=error.fix)
