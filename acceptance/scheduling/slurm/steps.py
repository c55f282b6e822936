"""One command on the nodes of an allocation, and whether the cluster let it end by itself."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from acceptance.errors import RunnerError
from acceptance.probe.late_files import list_files
from acceptance.scheduling.logs import read_end
from acceptance.scheduling.processes import Invocation, Outcome, Tree, running
from acceptance.scheduling.signals import shielded, was_cancelled
from acceptance.scheduling.slurm import client
from acceptance.scheduling.slurm.agent import STOP, report_file
from acceptance.scheduling.slurm.allocation import Allocation
from acceptance.storage import read_regular

_STOPPING_SECONDS = 20


class _Report(BaseModel):
    code: int
    stopped: bool = False
    signalled: bool = False
    """Whether someone other than the controller did."""
    oom_kills: int = 0
    problem: str | None = None


class Step:
    def __init__(self, allocation: Allocation, tree: Tree, nodes: int, folder: Path, shared: Path) -> None:
        self._allocation = allocation
        self._tree = tree
        self._folder = folder
        self._shared = shared
        self.nodes = allocation.nodes[:nodes]
        self._stopped_at: float | None = None
        self._late: str | None = None
        self._has_all_files = False

    def _reports(self) -> dict[str, _Report]:
        found = {}
        for number, node in enumerate(self.nodes):
            with suppress(OSError, ValidationError):
                found[node.name] = _Report.model_validate_json(
                    read_regular(report_file(self._folder, number))
                )
        return found

    @property
    def exit_code(self) -> int | None:
        """That of a node that failed by itself, if there is one."""
        reports = sorted(self._reports().values(), key=lambda report: (not report.code, report.stopped))
        return reports[0].code if len(reports) == len(self.nodes) else None

    @property
    def oom_kills(self) -> int:
        return sum(report.oom_kills for report in self._reports().values())

    def _stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            with suppress(RunnerError):  # The job is over already.
                client.ask("scancel", f"--signal={STOP.value}", self._allocation.job)

    def wait(self, seconds: float) -> bool:
        """Whether it has ended. Under NCCL the other nodes would wait long for one that has failed."""
        if self._tree.wait(seconds):
            return True
        if any(report.code for report in self._reports().values()):
            self._stop()
        return self._stopped_at is not None and time.monotonic() > self._stopped_at + _STOPPING_SECONDS

    def catch_up(self) -> None:
        if self._has_all_files or self._late:
            return
        has_ended = self._tree.exit_code is not None
        try:
            self._allocation.catch_up(self._shared)
            self._has_all_files = has_ended
        except RunnerError as error:
            self._late = str(error)

    def end(self) -> None:
        if self._tree.exit_code is None:
            self._stop()
            self._tree.wait(_STOPPING_SECONDS)
        self.catch_up()

    def trouble(self) -> str | None:
        """Why its ending says nothing about the wheel."""
        reports = self._reports()
        if self.exit_code == 0 and not self._late and not any(one.signalled for one in reports.values()):
            return None
        if mishap := self._allocation.mishap():
            self._allocation.loss = mishap
            return mishap
        if self._late:
            return self._late
        for node in self.nodes:
            report = reports.get(node.name)
            if report is None:
                return f"Node {node.name} failed, or its step was killed from outside the run. Run again."
            if report.problem:
                return (
                    f"Node {node.name} could not start the job: {report.problem}. Check the shared storage."
                )
            if report.signalled:
                return f"The job on node {node.name} was stopped from outside the run. Run again."
        return None


def _write_order(path: Path, order: dict[str, object]) -> None:
    """It holds the job's variables, which a command line would show to all."""
    partial = path.with_name(f"{path.name}.partial")
    partial.touch(0o600)
    partial.write_text(json.dumps(order), encoding="utf-8")
    partial.rename(path)


@contextmanager
def step(
    allocation: Allocation,
    command: Invocation,
    log: Path,
    *,
    nodes: int,
    has_gpus: bool,
    shared: Path,
    inputs: Iterable[Path] = (),
) -> Iterator[Step]:
    """The log's folder must be this step's own. The nodes and this machine both write within `shared`.

    The command starts only on a node that sees all `inputs`.
    """
    if allocation.loss:
        raise RunnerError(allocation.loss)
    order = log.with_name("order")
    _write_order(
        order,
        {
            "words": list(command.words),
            # The login node's may not be there.
            "variables": {name: value for name, value in command.variables.items() if name != "TMPDIR"},
            "cwd": str(command.cwd),
            "nodes": nodes,
            "address": allocation.address,
            "has_gpus": has_gpus,
            "files": dict.fromkeys(map(str, inputs), (0, 0)) | list_files(shared),
        },
    )
    start = allocation.on_nodes(nodes, ["run", str(order), str(allocation.settings.file_delay)])
    with running(start, log) as tree:
        started = Step(allocation, tree, nodes, log.parent, shared)
        try:
            yield started
        except Exception:
            with shielded():  # Another launch may follow in this allocation.
                started.end()
            raise
        if not was_cancelled():
            started.end()


def run_on_nodes(
    allocation: Allocation, command: Invocation, timeout: float, *, nodes: int, has_gpus: bool
) -> Outcome:
    """Raises if the cluster ends it."""
    folder = command.cwd / f"step-{os.urandom(4).hex()}"
    folder.mkdir()
    log = folder / "step.log"
    deadline = time.monotonic() + timeout
    with step(allocation, command, log, nodes=nodes, has_gpus=has_gpus, shared=command.cwd) as started:
        while not (has_ended := started.wait(0.1)) and time.monotonic() < deadline:
            continue
    if trouble := started.trouble():
        raise RunnerError(trouble)
    return Outcome((started.exit_code or 0) if has_ended else 1, read_end(log), not has_ended)
