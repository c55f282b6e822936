"""What a case is meant to do, fixed before it starts."""

from typing import Any, Literal

from pydantic import JsonValue

from acceptance.contracts.base import Record
from acceptance.contracts.config import Policy, Training

Dtype = Literal["fp32", "bf16", "fp16"]

TRAIN = "train"
REPEAT = "repeat"
"""The train launch once more, to tell a difference between two runs from chance."""
INTERRUPT = "interrupt"
RESUMES = ("resume-1", "resume-2")
LAYERS = "layers"
RELOAD = "reload"
OVERFIT = "overfit"
SERVE = "serve"
AGAIN = "-again"
"""Follows the name of a perf launch that is repeated, because the first one was too slow."""
UNCACHED = "-uncached"
"""Follows the name of a perf launch that is repeated without oneDNN's caches, to confirm a leak."""


class Settings(Training):
    """A case as the config states it, without credentials. The gate compares these."""

    files: dict[str, str] = {}
    """The SHA-256 of each file and each other case that the case names, by its key."""
    has_images: bool = False
    """Whether some of its rows have any."""

    @property
    def data_parallel(self) -> int:
        return self.ranks // self.sequence_parallel

    @property
    def accelerate_settings(self) -> dict[str, Any]:
        return self.accelerate if isinstance(self.accelerate, dict) else {}

    @property
    def tiny(self) -> bool:
        return self.model.startswith("tiny:")

    @property
    def main_phase(self) -> str:
        return SERVE if self.serve else TRAIN

    @property
    def perf_phases(self) -> dict[str, int | None]:
        """Each with its sequence length, unless the script decides that."""
        if self.perf is None:
            return {}
        swept = self.provides("data") and self.provides("length")
        return {f"perf-{length}": length for length in self.perf.lengths} if swept else {"perf": None}

    @property
    def phases(self) -> list[str]:
        measured = (name + suffix for name in self.perf_phases for suffix in ("", AGAIN, UNCACHED))
        return [self.main_phase, REPEAT, LAYERS, RELOAD, INTERRUPT, *RESUMES, OVERFIT, *measured]

    def world_size(self, phase: str) -> int:
        """A server is one process to us, however many GPUs it is given."""
        return 1 if phase in (LAYERS, RELOAD, SERVE) else self.ranks

    def nodes_of(self, phase: str) -> int:
        return min(self.nodes, self.world_size(phase))

    def provides(self, offer: str) -> bool:
        """Built-in recipes offer everything; a script offers what its case says."""
        return not self.script or offer in self.offers


class ModelFacts(Record):
    revision: str
    """The hub commit, or a digest of a tiny model's files or of a folder's listing."""
    config_sha256: str
    stored_dtype: Dtype | None = None
    quantised: bool = False
    unreached: list[str] = []
    """Patterns of the modules on which an adapter gets no gradient from text."""
    no_reference: dict[Literal["layers", "ends"], str] = {}
    """Why the layer reference cannot rebuild some of its layers, or its embedding and head."""
    rearranged: bool = False
    """Whether transformers splits or joins most of its tensors as it loads them."""
    shape: Literal["encoder", "encoder-decoder"] | None = None
    """None for a decoder."""
    classifies: bool = False
    """Whether its files are of a classifier."""
    has_dropout: bool = False
    has_processor: bool = False
    """Whether its files have one for images or sound."""
    unreached_by_images: list[str] = []
    """Patterns of the tower's modules whose output the model does not use."""


class DataFacts(Record):
    sha256: str
    rows: int
    copies: dict[int, int] = {}
    """For rows that the file repeats: the first one's index, and how often it stands there."""
    holdout_rows: int = 0
    text: bool = False
    """Whether every row is plain text."""
    labelled: bool = False
    """Whether the rows have classes."""
    own_dataset: bool = False
    """Whether they are those of the trainer's own dataset, which it reads by itself."""


class FileAudit(Record):
    """The candidates' installed files, compared with their wheels' RECORDs."""

    files: int
    differing: list[str]
    overlays: list[str]


class Inputs(Record):
    """What a case depends on beside its settings. A pass is stale once any of it has changed."""

    files: dict[str, str] = {}
    """A digest of each of the user's files that a job read. Paths within the config's folder are relative."""
    stated: dict[str, str] = {}
    """A salted digest of each variable that the config sets, and that is masked in the settings."""
    passed: dict[str, str] = {}
    """The same, of each variable that `pass-env` handed on."""
    machine: str
    """The same, of the host's name."""


class CasePlan(Record):
    name: str
    settings: Settings
    policy: Policy
    args: dict[str, JsonValue]
    """The trainer's arguments: the case's, over the recipe's defaults."""
    lora: dict[str, JsonValue]
    data: DataFacts
    environment: str
    """The name of its entry in the run's `environments`."""
    model: ModelFacts | None = None
    identity: str | None = None
    trouble: str | None = None
    """Why the runner could not carry the case out."""
    no_baseline: str | None = None
    """Why there is no release to compare with, though the case asks for one."""
    kept_from: str | None = None
    """For a release's side of a case: the earlier run on this host whose launches stand here."""
    rerun: str
    mentions: list[str] | None = None
    """Of the words that could excuse something, those that stand in the case's own script or command."""
    inputs: Inputs | None = None
    audit: FileAudit | None = None
    """Made as the case ended. It stands in for the environment's last one, if the run was killed."""


def resume_stops(steps: int, epochs: float) -> list[int]:
    """The steps after which a run is stopped: one in the first epoch, one in a later epoch."""
    per_epoch = round(steps / max(epochs, 1))
    later = per_epoch + 1 if epochs > 1 else steps // 2 + 1
    return sorted({stop for stop in (1, later) if stop < steps})
