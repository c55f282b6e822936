"""The settings of a preference loss, for the probe and the judge alike."""

from dataclasses import dataclass
from typing import Any, Literal

OBJECTIVES = ("dpo", "orpo", "simpo", "reward")
LOSSES = (
    *("sigmoid", "hinge", "ipo", "robust", "sigmoid_norm"),
    *("nca_pair", "sppo_hard", "apo_zero", "apo_down"),
)
"""DPO's, by TRL's names."""
_OTHER_TERMS = ("ld_alpha", "use_weighting", "sync_ref_model", "reference_free", "rpo_alpha", "alpha")
HELD = ("beta", "loss_type", "label_smoothing", "simpo_gamma", "cpo_alpha", "center_rewards_coefficient")
TRL_NAMES = (*HELD, *_OTHER_TERMS, "loss_weights", "f_divergence_type")


@dataclass(frozen=True)
class Preference:
    loss: str = "sigmoid"
    """One of LOSSES, or an objective other than DPO."""
    beta: float = 0.1
    smoothing: float = 0.0
    margin: float = 0.0
    """SimPO's gamma."""
    imitation: float = 0.0
    """The weight of cross-entropy on the chosen answers."""
    imitates: Literal["answers", "answer tokens", "all tokens"] = "answers"
    """What that is a mean over."""
    centring: float = 0.0
    unknown: str = ""
    """The setting that makes it a loss which is not recomputed."""
    partial: bool = False
    """Whether a Trainer's own arguments fill in what the case leaves out."""


def from_trl(objective: str, args: dict[str, Any]) -> Preference:
    """What `args` leaves out is as in the objective's paper."""

    def number(name: str, usual: float = 0.0) -> float:
        return float(value) if isinstance(value := args.get(name), int | float) else usual

    kinds = args.get("loss_type") or "sigmoid"
    kinds = kinds if isinstance(kinds, list) else [kinds]
    other = [name for name in _OTHER_TERMS if args.get(name)]
    other += ["loss_weights"] * (args.get("loss_weights") not in (None, [1]))
    other += ["f_divergence_type"] * (
        "reverse_kl" not in str(args.get("f_divergence_type") or "reverse_kl").lower()
    )
    other += ["loss_type"] * (objective == "dpo" and (len(kinds) > 1 or kinds[0] not in LOSSES))
    loss, of_trl = kinds[0] if objective == "dpo" else objective, "max_length" in args
    # Releases differ in whether it smooths the plain loss.
    other += ["label_smoothing"] * (loss == "sigmoid" and bool(number("label_smoothing")))
    return Preference(
        loss="sigmoid" if "loss_type" in other else loss,
        beta=number("beta", 0.1),
        smoothing=number("label_smoothing"),
        margin=number("simpo_gamma", 0.5),
        imitation=1.0 if loss == "orpo" else number("cpo_alpha"),
        imitates="answer tokens" if loss != "orpo" else "all tokens" if of_trl else "answers",
        centring=number("center_rewards_coefficient"),
        unknown=next(iter(other), ""),
        partial=True,
    )
