"""What a case is meant to do, fixed before it starts."""

from typing import Any, Literal

from pydantic import JsonValue

from acceptance.contracts.base import Record
from acceptance.contracts.config import Objective, Policy, Sharding, Training

Dtype = Literal["fp32", "bf16", "fp16"]

TRAIN = "train"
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

# Arguments that add a term to the loss, or change it in a way that a replay cannot repeat.
_CUSTOM_LOSS = (
    "label_smoothing_factor",
    "moe_aux_loss_coef",
    "neftune_noise_alpha",
    "use_asft_loss",
    "use_dft_loss",
    "use_eaft_loss",
)


class Settings(Training):
    """A case as the config states it, without credentials. The gate compares these."""

    files: dict[str, str] = {}
    """The SHA-256 of each file that the case names, by its key."""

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
    def uses_kt(self) -> bool:
        return bool(self.args.get("use_kt"))

    @property
    def quantised(self) -> bool:
        return bool(self.args.get("quantization_bit"))

    @property
    def planned_objective(self) -> Objective:
        if self.objective:
            return self.objective
        custom = any(self.args.get(name) for name in _CUSTOM_LOSS)
        return "custom" if custom or self.args.get("stage", "sft") not in ("sft", "pt") else "token-mean"

    @property
    def planned_sharding(self) -> Sharding | None:
        if self.args.get("fsdp") or self.accelerate_settings.get("distributed_type") == "FSDP":
            return "fsdp2"
        return self.sharding if self.recipe == "script" else "replicated"

    @property
    def planned_dtype(self) -> Dtype | None:
        """The dtype that the case asks for by name, if it does."""
        mixed = self.accelerate_settings.get("mixed_precision")
        if self.args.get("bf16") or self.args.get("pure_bf16") or mixed == "bf16":
            return "bf16"
        return "fp16" if self.args.get("fp16") or mixed == "fp16" else None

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
        return [self.main_phase, LAYERS, RELOAD, INTERRUPT, *RESUMES, OVERFIT, *measured]

    def world_size(self, phase: str) -> int:
        """A server is one process to us, however many GPUs it is given."""
        return 1 if phase in (LAYERS, RELOAD, SERVE) else self.ranks

    def provides(self, offer: str) -> bool:
        """Built-in recipes offer everything; a script offers what its case says."""
        return self.recipe != "script" or offer in self.offers


class ModelFacts(Record):
    revision: str
    """The hub commit, or a digest of a tiny model's files or of a folder's listing."""
    config_sha256: str
    stored_dtype: Dtype | None = None
    quantised: bool = False


class DataFacts(Record):
    sha256: str
    rows: int
    copies: dict[int, int] = {}
    """For rows that the file repeats: the first one's index, and how often it stands there."""
    holdout_rows: int = 0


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
    rerun: str

    def number(self, argument: str) -> float:
        """A numeric argument, or 0 if it is not set."""
        value = self.args.get(argument)
        return float(value) if isinstance(value, int | float) else 0.0

    @property
    def uses_adam(self) -> bool:
        """Whether the optimizer is known to be plain AdamW. A script chooses its own."""
        others = any(
            self.args.get(key)
            for key in ("use_adam_mini", "use_badam", "use_muon", "use_galore", "use_apollo")
        )
        chosen = str(self.args.get("optim", "adamw_torch"))
        return (
            self.settings.recipe != "script" and chosen in ("adamw_torch", "adamw_torch_fused") and not others
        )

    @property
    def epochs(self) -> float:
        return self.number("num_train_epochs")


def resume_stops(steps: int, epochs: float) -> list[int]:
    """The steps after which a run is stopped: one in the first epoch, one in a later epoch."""
    per_epoch = round(steps / max(epochs, 1))
    later = per_epoch + 1 if epochs > 1 else steps // 2 + 1
    return sorted({stop for stop in (1, later) if stop < steps})
