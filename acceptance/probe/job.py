"""What the controller asks of one launch."""

import json
import os
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STARTS_RANKS = "starts-ranks"
"""A file in the launch's folder, which says that the command has tried to start ranks of its own."""
INPUTS = "inputs"
"""A file in the launch's folder, which lists the user's files that the job has read."""
IMPORTS = "imports"
"""The suffix of a rank's file that lists its imports."""
LINES = "lines"
"""The suffix of a rank's file that lists the candidates' lines that it ran."""
NODE = "TRAIN_ACCEPTANCE_NODE"
"""The variable that holds Slurm's name for the machine."""


@dataclass(frozen=True)
class Job:
    stamp: dict[str, Any]
    """The fields that open every rank file: format, run id, identity, case, phase, world size."""
    recipe: str
    device: str
    args: dict[str, Any]
    lora: dict[str, Any]
    script: list[str]
    model: str
    data: str
    holdout: str
    output: str
    """Where the trainer saves."""
    folder: str
    """This launch's own files: evidence, logs and what ranks tell each other."""
    kept: str
    """Files that a later launch of the case reads."""
    nodes: int = 1
    file_delay: float = 0
    """How many seconds a file may take to show on another machine."""
    holds: list[str] = field(default_factory=list)
    """Files to keep locked for as long as the rank lives, so that its GPUs are not leased again."""
    analyses: list[str] = field(default_factory=list)
    """The facts that checks will read."""
    objectives: list[str] = field(default_factory=lambda: ["token-mean"])
    """The planned one, and then any other way of averaging that the case allows."""
    head: str = "causal"
    """What the model is planned to predict."""
    sequence_parallel: int = 1
    unused: list[str] = field(default_factory=list)
    freeze: list[str] = field(default_factory=list)
    exercises: list[str] = field(default_factory=list)
    candidates: dict[str, dict[str, Any]] = field(default_factory=dict)
    given_model: bool = True
    """Whether it is to train the model in `model`."""
    given_data: bool = True
    saves_peft: bool = True
    merge: bool = False
    save_step: int | None = None
    stop: bool = False
    """Whether to wait for SIGTERM once the checkpoint at `save_step` is written."""
    hands_over: bool = False
    """Whether that checkpoint is to be resumed, though this launch goes on."""
    resume_step: int = 0
    resume_from: str | None = None
    warm_up: int | None = None
    """Set for a launch that is only timed."""
    length: int | None = None
    """The number of tokens that each row is to be cut to."""
    serve: dict[str, Any] | None = None
    trained_ranks: int = 1
    """How many ranks the case trains with, whatever this launch has."""
    task: str = "sft"
    supervise: str = "answers"
    template: str | None = None
    """Whose rendering rows are compared with; see Supervision."""
    splits: bool = False
    """Whether packing may split a row over sequences. The next two are as in Supervision."""
    overwrites_starts: bool = False
    end_text: str = ""
    has_images: bool = False
    image_pixels: list[int] | None = None
    """The least and the greatest area to which the trainer scales an image."""
    optimizer: str | None = None
    """The formula that its updates are to follow, whatever its class."""
    evaluates: bool = False
    # Where the case does not state one of these, a Trainer's own arguments do.
    label_smoothing: float | None = None
    neftune_alpha: float | None = None
    auxiliary_loss_weight: float | None = None
    max_length: int | None = None
    preference: dict[str, Any] | None = None
    loss_settings: dict[str, Any] = field(default_factory=dict)
    """Those that the case states, by the names of recipes/objective_arguments.py."""
    rewards: list[str] = field(default_factory=list)
    """Each as FILE:NAME, or `built-in`. A job that has any trains on rollouts."""
    reference_loss: str | None = None
    """As FILE:NAME."""
    trains_weights: bool = False
    """Whether it is to train the model's own weights."""
    trains: list[str] = field(default_factory=list)
    """Patterns, if only some of them."""
    unreached: list[str] = field(default_factory=list)
    """Patterns of the modules that text does not pass through."""
    zero_on_cpu: bool = False
    partition_all: bool = False
    """Whether ZeRO-3 is to partition tensors however small they are."""
    stated_clip: float | None = None
    """The clipping limit, if the case itself states one."""
    user_folders: list[str] = field(default_factory=list)
    """Where the config, the script and the mounts are."""
    script_file: str | None = None
    """Set if `script` starts with a file of the user's."""
    starts_ranks: bool = False
    """Whether `script` is started once, and not once for each rank."""
    lists_lines: bool = False
    edit: list[str] | None = None
    """A file of a candidate, and the path of the source that is to run in its place."""
    followed: list[str] = field(default_factory=list)
    """In a process that `script` has started: what Python was asked to run."""

    @classmethod
    def read(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text(encoding="utf-8")))

    @property
    def rank(self) -> int:
        """A command that starts its node's ranks counts as the first of them."""
        first = int(os.environ["NODE_RANK"]) * self.ranks_per_node if self.nodes > 1 else 0
        return int(os.environ.get("RANK", first))

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    @property
    def world_size(self) -> int:
        return int(self.stamp["world_size"])

    @property
    def objective(self) -> str:
        return self.objectives[0]

    @property
    def is_a_command(self) -> bool:
        """Whether `script` is neither a Python file nor a module, and so takes the process's place."""
        return self.recipe == "script" and not (self.followed or self.script[0] in ("-m", self.script_file))

    @property
    def candidate_files(self) -> dict[str, str]:
        """The candidate that each installed file belongs to, by the file's full path."""
        site = sysconfig.get_paths()["purelib"]
        return {f"{site}/{file}": name for name, wheel in self.candidates.items() for file in wheel["files"]}

    def rank_file(self, suffix: str, rank: int | None = None) -> Path:
        return Path(self.folder) / f"rank-{self.rank if rank is None else rank}.{suffix}"


def read_rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def replace_file(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
