"""launch.json: how one launch of a case's ranks began and ended, as seen from outside."""

from typing import Literal

from pydantic import AwareDatetime

from acceptance.contracts.base import EvidenceFormat, Record

Ending = Literal["exited", "timeout", "stalled", "interrupted", "cancelled"]


class RankExit(Record):
    rank: int
    exit_code: int | None = None
    signal: str | None = None
    stopped: bool = False
    """Whether the launcher or the supervisor had asked the rank to stop."""
    stage: str | None = None
    probe: Literal["recording", "analysing", "failed"] | None = None
    """What the probe itself was doing as the rank ended; `failed` if its own code raised."""
    log_tail: list[str] = []
    """Its last traceback with that one's causes, if it failed with one. Otherwise its last lines."""
    stack: list[str] = []
    """The rank's Python stack when the launch timed out or stalled."""


class Checkpoint(Record):
    """The mark of a complete checkpoint, made once every rank is past saving it."""

    identity: str
    step: int
    files: dict[str, str]


class Stranger(Record):
    """A process that was on a leased GPU, and not of the job."""

    gpu: str
    pid: int
    process: str | None = None
    """Its name and user; absent if the controller cannot see it."""
    memory: int | None = None


class Node(Record):
    """A machine of a Slurm cluster."""

    name: str
    gpus: list[str] = []
    """Their UUIDs."""
    gpu_model: str | None = None


class Launch(Record):
    format: EvidenceFormat
    field_count: int | None = None
    """From format 4 on: how many fields the file has, at any depth."""
    run_id: str
    identity: str
    phase: str
    command: list[str]
    forked: bool = False
    """Whether each rank was forked from a process that had made the imports already."""
    lease: list[str]
    """UUIDs of the leased GPUs."""
    slurm_job: str | None = None
    nodes: list[Node] = []
    """Under Slurm: those of this launch, in the order of their ranks."""
    strangers: list[Stranger] = []
    started: AwareDatetime | None = None
    timeout: float
    stall: float
    seconds: float
    quiet: float | None = None
    """For a timeout: the seconds since the last sign of progress."""
    slowest: float | None = None
    """For a timeout: the longest time between two signs of progress, since the first batch."""
    ending: Ending
    """`interrupted` is the planned SIGTERM of a resume test."""
    exit_code: int | None
    ranks: list[RankExit]
    log_tail: list[str] = []
    checkpoint: Checkpoint | None = None
    checkpoint_problem: str | None = None
    oom_kills: int | None = None
    """How many processes the host's kernel killed for lack of memory during the launch."""
    control: Literal["passed", "failed"] | None = None
    """After a failure on GPUs or on a cluster: how torch alone did there."""
    trouble: str | None = None
    """A fault of the runner, such as a full disk."""
