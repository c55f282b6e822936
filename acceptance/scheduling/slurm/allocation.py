"""The nodes that Slurm has granted, and what can be asked of them."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acceptance.contracts.host import Slurm
from acceptance.contracts.launch import Node
from acceptance.errors import RunnerError
from acceptance.probe.late_files import await_files, newest
from acceptance.scheduling.logs import last_lines
from acceptance.scheduling.processes import Invocation, running
from acceptance.scheduling.signals import checkpoint
from acceptance.scheduling.slurm import client

_CLEANUP_SECONDS = 5
_ANSWER_SECONDS = 120
_AWAIT_AGENT = """
waited=0
until [ -x "$1" ] && [ -r "$6" ]; do
  [ "$waited" -ge "$0" ] && echo "$SLURMD_NODENAME cannot run $1 and read $6" && exit 1
  waited=$((waited + 1))
  sleep 1
done
exec "$@"
"""


@dataclass
class Allocation:
    job: str
    settings: Slurm
    python: Path
    agent: Path
    count: int
    """Of its nodes."""
    nodes: list[Node] = field(default_factory=list)
    address: str = ""
    """Of the first node."""
    least_gpu_memory: int = 0
    least_shared_memory: int = 0
    loss: str | None = None
    """Why it serves no further launch."""

    @property
    def _agent_command(self) -> list[str]:
        return [str(self.python), "-E", "-s", "-S", "-B", str(self.agent)]

    def on_nodes(self, count: int, words: Sequence[str], prelude: Sequence[str] = ()) -> Invocation:
        """Starts the agent on the first `count` of them."""
        names = ",".join(node.name for node in self.nodes[:count])
        options = [f"--jobid={self.job}", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
        options += [f"--nodelist={names}"] if count < self.count else []
        options += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--kill-on-bad-exit=0"]
        options += ["--wait=0", "--export=ALL", "--chdir=/"]
        command = ["srun", *options, *prelude, *self._agent_command, *words]
        return Invocation(command, client.variables(), self.agent.parent)

    def mishap(self) -> str | None:
        """What Slurm says has happened to the job."""
        try:
            what = client.settled_state_of(self.job, patience=_CLEANUP_SECONDS).mishap
        except RunnerError as error:
            return str(error)
        if what is None:
            return None
        cure = "Raise 'time-limit' under 'slurm' in the host settings. " if "time limit" in what else ""
        return f"Slurm's job {self.job} {what}. {cure}Run again with --resume."

    def _answers(self, start: Invocation, cure: str) -> list[dict[str, Any]]:
        with tempfile.NamedTemporaryFile(dir=self.agent.parent, suffix=".partial") as log:
            with running(start, Path(log.name)) as tree:
                in_time = tree.wait(_ANSWER_SECONDS + self.settings.file_delay)
            lines = Path(log.name).read_text(encoding="utf-8", errors="replace").splitlines()
        answers, others = [], []
        for line in lines:
            with suppress(ValueError, TypeError):
                answers.append(dict(json.loads(line)))
                continue
            others.append(line)
        if not in_time or tree.exit_code != 0:
            said = " ".join(last_lines("\n".join(others), 3)) if in_time else "it took too long"
            problem = f"A node of Slurm's job {self.job} did not answer: {said.removesuffix('.')}. {cure}"
            self.loss = self.mishap() or problem
            raise RunnerError(self.loss)
        return answers

    def survey(self, *, with_gpus: bool) -> None:
        prelude = ["/bin/sh", "-c", _AWAIT_AGENT, f"{self.settings.file_delay:.0f}"]
        cure = "The cache folder and its Python must be on storage that the nodes share."
        answers = self._answers(self.on_nodes(self.count, ["describe"], prelude), cure)
        machines = sorted((one for one in answers if "name" in one), key=lambda one: one["number"])
        for machine in machines:
            own = [one["gpu"] for one in answers if "gpu" in one and one["number"] == machine["number"]]
            gpus = own if with_gpus else []
            if with_gpus and not gpus:
                why = machine.get("gpu_error", "Slurm did not set CUDA_VISIBLE_DEVICES")
                raise RunnerError(
                    f"Node {machine['name']} shows no GPU: {why}.", "Check its driver, and gres.conf."
                )
            model = gpus[0]["name"] if gpus else None
            self.nodes.append(Node(name=machine["name"], gpus=[gpu["uuid"] for gpu in gpus], gpu_model=model))
        self.least_gpu_memory = min((one["gpu"]["memory"] for one in answers if "gpu" in one), default=0)
        self.least_shared_memory = min(machine["shared_memory"] for machine in machines)
        self.address = client.address_of(self.nodes[0].name) if self.count > 1 else ""

    def catch_up(self, folder: Path) -> None:
        """Waits until this machine sees all that the nodes have written there."""
        answers = self._answers(self.on_nodes(self.count, ["list", str(folder)]), "Run again with --resume.")
        listing = newest((one["path"], tuple(one["state"])) for one in answers)
        if lacking := await_files(listing, self.settings.file_delay, checkpoint):
            raise RunnerError(
                f"A node wrote {lacking[0]}, and it did not show here within {self.settings.file_delay:g} s.",
                "Raise 'file-delay' under 'slurm' in the host settings.",
            )
