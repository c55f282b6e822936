"""Slurm's commands, and what they say of a job."""

import re
import shutil
import subprocess
import time
from dataclasses import dataclass

from acceptance.errors import RunnerError
from acceptance.scheduling.inheriting import inherit
from acceptance.scheduling.logs import last_lines

_COMMANDS = ("sbatch", "srun", "scontrol", "scancel", "sinfo")
# Slurm stores a job's variables, so the runner's tokens stay out. So do those of a job that we run in.
_PASSED = (
    *("PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH", "RUNNER_TRACKING_ID"),
    *("SLURM_CONF", "SLURM_CONF_SERVER"),
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION"),
)
_ANSWER_SECONDS = 120
_WAITING = ("PENDING", "CONFIGURING")
_NEVER_MET = ("PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit", "BadConstraints")
_ENDINGS = {
    "CANCELLED": "was cancelled from outside the run",
    "NODE_FAIL": "lost a node",
    "PREEMPTED": "was pre-empted",
    "SUSPENDED": "was suspended",
    "TIMEOUT": "reached its time limit",
}


def variables() -> dict[str, str]:
    return inherit(_PASSED)


def ensure_installed() -> None:
    for command in _COMMANDS:
        if not shutil.which(command):
            raise RunnerError(
                f"Slurm's {command} is not on PATH.", "Run this on a login node, or without --executor slurm."
            )


def ask(*words: str, given: str = "", seconds: float = _ANSWER_SECONDS) -> str:
    try:
        ended = subprocess.run(
            words,
            input=given,
            env=variables(),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise RunnerError(f"Slurm did not answer {words[0]} in {seconds:g} s.", "Run again.") from None
    if ended.returncode:
        said = " ".join(last_lines(ended.stderr or ended.stdout, 3))
        raise RunnerError(
            f"Slurm refused {words[0]}: {said.removesuffix('.')}.",
            "Check the cluster, and 'slurm' in the host settings.",
        )
    return ended.stdout


@dataclass(frozen=True)
class JobState:
    state: str
    reason: str = ""
    was_preempted: bool = False
    """A job that is given time to end is still running."""
    was_suspended: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def can_never_start(self) -> bool:
        return self.is_waiting and self.reason in _NEVER_MET

    @property
    def mishap(self) -> str | None:
        """What happened to a job that should be running."""
        if self.was_preempted or self.was_suspended:
            return _ENDINGS["PREEMPTED" if self.was_preempted else "SUSPENDED"]
        if self.reason == "TimeLimit":
            return _ENDINGS["TIMEOUT"]
        return None if self.state == "RUNNING" else _ENDINGS.get(self.state, "was ended from outside the run")


def state_of(job: str, seconds: float = _ANSWER_SECONDS) -> JobState:
    try:
        text = ask("scontrol", "--oneliner", "show", "job", job, seconds=seconds)
    except RunnerError as error:
        if "Invalid job id" in error.problem:
            return JobState("FORGOTTEN")
        raise
    fields = dict(re.findall(r"\b(JobState|Reason|PreemptTime|SuspendTime)=(\S+)", text))
    return JobState(
        fields.get("JobState", ""),
        fields.get("Reason", "None").replace("None", "it has not been considered yet"),
        was_preempted=fields.get("PreemptTime", "None") != "None",
        was_suspended=fields.get("SuspendTime", "None") != "None",
    )


def settled_state_of(job: str, patience: float, seconds: float = _ANSWER_SECONDS) -> JobState:
    """While Slurm cleans up after a job, it shows COMPLETING in the place of how the job ended."""
    deadline = time.monotonic() + patience
    while (state := state_of(job, seconds)).state == "COMPLETING" and time.monotonic() < deadline:
        time.sleep(0.1)
    return state


def address_of(node: str) -> str:
    """A node's name need not be one that other machines can look up."""
    found = re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "--oneliner", "show", "node", node))
    return found[1] if found else node
