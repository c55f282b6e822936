"""TRL's names for the settings of GRPO, RLOO and KTO, for the probe and the judge alike."""

from dataclasses import replace
from itertools import product
from typing import Any

from ..objectives import GRPO_LOSSES, KTO_LOSSES, KtoLoss, PolicyLoss, Sampler

Arguments = dict[str, Any]

OF_SAMPLER = ("num_generations", "max_completion_length", "temperature", "num_iterations")
_OF_ANY_POLICY = ("beta", "epsilon", "epsilon_high", "mask_truncated_completions", "reward_weights")
OF_LOSS = {
    "grpo": (
        *_OF_ANY_POLICY,
        *("loss_type", "scale_rewards", "delta", "importance_sampling_level", "use_bias_correction_kl"),
    ),
    "rloo": (*_OF_ANY_POLICY, "normalize_advantages", "reward_clip_range"),
    "kto": ("beta", "loss_type", "desirable_weight", "undesirable_weight"),
}
"""By objective: the settings that the recomputed loss follows."""
_OF_ROUNDS = ("steps_per_generation", "max_prompt_length", "repetition_penalty", "generation_kwargs")
_OF_TRUNCATION = ("top_k", "top_p", "min_p")
_USUAL = {
    "sync_ref_model": False,
    "top_entropy_quantile": 1.0,
    "entropy_coef": 0.0,
    "use_adaptive_entropy": False,
    "off_policy_mask_threshold": None,
    "multi_objective_aggregation": "sum_then_normalize",
    "overlong_filter": False,
    "advantage_estimator": "grpo",
    "kl_in_reward": False,
    "ref_model": None,
}
"""With any other value, the loss has a term that is not recomputed."""
_OF_VLLM = ("use_vllm", "vllm_importance_sampling_correction")
OF_OBJECTIVES = frozenset().union(OF_SAMPLER, _OF_ROUNDS, _OF_TRUNCATION, _USUAL, _OF_VLLM, *OF_LOSS.values())
_SCALINGS = {True: "group", False: "none", None: "group"}


def _number(args: Arguments, name: str, usual: float) -> float:
    value = args.get(name)
    return float(value) if isinstance(value, int | float) else usual


def _count(args: Arguments, name: str) -> int | None:
    return int(_number(args, name, 0)) or None


def _scaling(args: Arguments) -> str:
    stated = args.get("scale_rewards")
    return _SCALINGS[stated] if stated is None or isinstance(stated, bool) else str(stated)


def unknown_setting(objective: str, args: Arguments) -> str:
    """Returns the setting that makes it a loss which is not recomputed, if there is one."""
    for name, usual in _USUAL.items():
        if args.get(name) not in (None, usual):
            return name
    if objective == "kto":
        return "" if args.get("loss_type") in (None, *KTO_LOSSES) else "loss_type"
    if objective == "rloo":
        return ""
    level = args.get("importance_sampling_level") or "token"
    # Releases differ in which ratio weighs the KL term then.
    is_ambiguous = level == "sequence" and args.get("beta") and args.get("use_bias_correction_kl")
    is_unknown = {
        "loss_type": args.get("loss_type") not in (None, *GRPO_LOSSES),
        "scale_rewards": _scaling(args) not in ("group", "batch", "none"),
        "importance_sampling_level": level not in ("token", "sequence") or is_ambiguous,
        "vllm_importance_sampling_correction": all(map(args.get, _OF_VLLM)),
    }
    return next((name for name, unknown in is_unknown.items() if unknown), "")


def sampler_from(args: Arguments) -> Sampler:
    return Sampler(
        group_size=_count(args, "num_generations"),
        max_completion_length=_count(args, "max_completion_length"),
        max_prompt_length=_count(args, "max_prompt_length"),
        temperature=_number(args, "temperature", 1.0) or 1.0,
        batches_per_round=_count(args, "steps_per_generation"),
        iterations=_count(args, "num_iterations"),
        keeps_every_token=(args.get("top_k"), args.get("top_p")) == (0, 1) and not args.get("min_p"),
        is_altered=bool(args.get("generation_kwargs")) or _number(args, "repetition_penalty", 1.0) != 1,
    )


def policy_loss_from(objective: str, args: Arguments) -> PolicyLoss:
    """What `args` leaves out is as in the objective's paper, with no KL term.

    A loss that is not recomputed gets the nearest one, which still shows what the rollouts depend on.
    """
    clip_low = _number(args, "epsilon", 0.2)
    shared = PolicyLoss(
        reward_weights=tuple(args.get("reward_weights") or ()),
        clip_low=clip_low,
        clip_high=_number(args, "epsilon_high", clip_low),
        beta=_number(args, "beta", 0.0),
        masks_truncated=bool(args.get("mask_truncated_completions")),
    )
    if objective == "rloo":
        limits = args.get("reward_clip_range")
        return replace(
            shared,
            reward_range=(limits[0], limits[1]) if limits else None,
            scale_rewards="batch" if args.get("normalize_advantages") else "none",
        )
    return replace(
        shared,
        loss_type=args["loss_type"] if args.get("loss_type") in GRPO_LOSSES else "grpo",
        scale_rewards=_scaling(args),
        largest_ratio=_number(args, "delta", 0.0) or None,
        ratio_by_sequence=args.get("importance_sampling_level") == "sequence",
        weighs_kl_by_ratio=bool(args.get("use_bias_correction_kl")),
    )


def reports_its_sampling(reported: Arguments) -> bool:
    """Such a trainer is built on TRL's, and is held to its conventions."""
    return "num_generations" in reported


def policy_conventions(objective: str, reported: Arguments, stated: Arguments) -> list[PolicyLoss]:
    """Returns each loss that fits the settings. A loop of another kind may differ where papers are silent."""
    args = reported | stated
    loss = policy_loss_from(objective, args)
    kinds = [loss.loss_type, "dapo by step"] if loss.loss_type == "dapo" else [loss.loss_type]
    spreads = [(1, 1e-4)]
    if not reports_its_sampling(reported):
        if objective == "grpo" and not args.get("loss_type"):
            kinds = ["grpo", "bnpo", "dapo by step"]
        if loss.scale_rewards != "none":
            spreads += [(0, 1e-4), (1, 1e-8), (0, 1e-8)]
    return [
        replace(
            loss,
            loss_type=kind,
            std_correction=correction,
            std_epsilon=epsilon,
            learns_padding_token=learns_padding,
            shows_special_tokens=shows,
        )
        for shows, learns_padding, kind, (correction, epsilon) in product(
            (False, True), (True, False), kinds, spreads
        )
    ]


def kto_loss_from(args: Arguments) -> KtoLoss:
    return KtoLoss(
        loss_type=args.get("loss_type") or "kto",
        beta=_number(args, "beta", 0.1),
        desirable_weight=_number(args, "desirable_weight", 1.0),
        undesirable_weight=_number(args, "undesirable_weight", 1.0),
        sft_weight=_number(args, "sft_weight", 0.0),
    )
