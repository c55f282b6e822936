"""TRL's names for the settings of a preference loss, for the probe and the judge alike."""

from typing import Any

from ..preference import LOSSES, Preference, SftMean

_OTHER_TERMS = ("ld_alpha", "use_weighting", "sync_ref_model", "reference_free", "rpo_alpha", "alpha")
HELD = ("beta", "loss_type", "label_smoothing", "simpo_gamma", "cpo_alpha", "center_rewards_coefficient")
OF_PREFERENCE = (*HELD, *_OTHER_TERMS, "loss_weights", "f_divergence_type")


def _unknown_setting(objective: str, kinds: list[str], args: dict[str, Any]) -> str:
    for name in _OTHER_TERMS:
        if args.get(name):
            return name
    if args.get("loss_weights") not in (None, [1]):
        return "loss_weights"
    if "reverse_kl" not in str(args.get("f_divergence_type") or "reverse_kl").lower():
        return "f_divergence_type"
    if objective == "dpo" and (len(kinds) > 1 or kinds[0] not in LOSSES):
        return "loss_type"
    if objective == "dpo" and kinds[0] == "sigmoid" and args.get("label_smoothing"):
        return "label_smoothing"  # Releases differ in whether it smooths that loss.
    return ""


def preference_from(objective: str, args: dict[str, Any]) -> Preference:
    """What `args` leaves out is as in the objective's paper."""

    def number(name: str, usual: float = 0.0) -> float:
        value = args.get(name)
        return float(value) if isinstance(value, int | float) else usual

    kinds = args.get("loss_type") or "sigmoid"
    kinds = kinds if isinstance(kinds, list) else [kinds]
    loss = objective
    if objective == "dpo":
        loss = kinds[0] if len(kinds) == 1 and kinds[0] in LOSSES else "sigmoid"
    sft_mean_over: SftMean = "answer tokens"
    if loss == "orpo":
        sft_mean_over = "all tokens" if "max_length" in args else "answers"
    return Preference(
        loss=loss,
        beta=number("beta", 0.1),
        label_smoothing=number("label_smoothing"),
        simpo_gamma=number("simpo_gamma", 0.5),
        sft_weight=1.0 if loss == "orpo" else number("cpo_alpha"),
        sft_mean_over=sft_mean_over,
        centring_weight=number("center_rewards_coefficient"),
        unknown=_unknown_setting(objective, kinds, args),
        partial=True,
    )
