"""The settings of a preference loss, for the probe and the judge alike."""

from dataclasses import dataclass
from typing import Literal

OBJECTIVES = ("dpo", "orpo", "simpo", "reward")
LOSSES = (
    *("sigmoid", "hinge", "ipo", "robust", "sigmoid_norm"),
    *("nca_pair", "sppo_hard", "apo_zero", "apo_down"),
)
"""DPO's, by TRL's names."""

SftMean = Literal["answers", "answer tokens", "all tokens"]


@dataclass(frozen=True)
class Preference:
    loss: str = "sigmoid"
    """One of LOSSES, or an objective other than DPO."""
    beta: float = 0.1
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.0
    sft_weight: float = 0.0
    """The weight of cross-entropy on the chosen answers."""
    sft_mean_over: SftMean = "answers"
    centring_weight: float = 0.0
    unknown: str = ""
    """The setting that makes it a loss which is not recomputed."""
    partial: bool = False
    """Whether a Trainer's own arguments fill in what the case leaves out."""
