"""Which formula an optimizer follows, and what its settings are called.

The case's plan decides where it names one. Otherwise the optimizer's class does, if its formula is known.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..reference.updates import Adafactor, Adam, Lion, Muon, Rule, Settings, Sgd

Group = dict[str, Any]

_OF_TORCH = ("SGD", "Adam", "AdamW", "Adafactor", "Muon")
_UNMISTAKABLE = ("Lion", "Muon")
"""Any library's class of that name, if its settings are the usual ones."""
_PLUMBING = {"params", "lr", "initial_lr", "max_lr", "min_lr", "foreach", "fused", "param_names", "name"}
_OF_LION = {"betas", "weight_decay"}
_OF_MUON = {"momentum", "nesterov", "ns_steps", "weight_decay", "wd", "adamw_betas", "adamw_eps"}


class Formula(NamedTuple):
    name: str
    rule: type[Rule]
    settings: Callable[[Group], Settings]
    """From a parameter group, as it was at a step."""
    has_8_bits: bool = False
    leaves_the_ends_to_adam: bool = False
    """Muon is for hidden layers, and some of its classes have Adam for the embedding and the head."""


def _common(group: Group) -> Settings:
    return Settings(
        learning_rate=float(group.get("lr") or 0),
        weight_decay=float(group.get("weight_decay", group.get("wd")) or 0),
    )


def _sgd(group: Group) -> Settings:
    return replace(
        _common(group),
        decays_the_gradient=True,
        beta1=group.get("momentum", 0.0),
        dampening=group.get("dampening", 0.0),
        nesterov=group.get("nesterov", False),
    )


def _with_betas(group: Group) -> Settings:
    beta1, beta2 = map(float, group["betas"])
    return replace(_common(group), beta1=beta1, beta2=beta2, epsilon=float(group.get("eps") or 0))


def _torchs_adamw(group: Group) -> Settings:
    return replace(_with_betas(group), amsgrad=group["amsgrad"])


def _torchs_adam(group: Group) -> Settings:
    return replace(_torchs_adamw(group), decays_the_gradient=not group.get("decoupled_weight_decay"))


def _transformers_adafactor(group: Group) -> Settings:
    return replace(
        _common(group),
        beta1=group["beta1"] or 0.0,
        decay_rate=group["decay_rate"],
        clip_threshold=group["clip_threshold"],
        added_to_squares=group["eps"][0],
        least_scale=group["eps"][1] if group["scale_parameter"] else None,
        largest_relative_step=1e-2 if group["relative_step"] else None,
    )


def _torchs_adafactor(group: Group) -> Settings:
    return replace(
        _common(group),
        decay_rate=group["beta2_decay"],
        clip_threshold=group["d"],
        epsilon=group["eps"][0] or torch.finfo(group["dtype"]).eps,
        least_scale=group["eps"][1],
        largest_relative_step=float(group["lr"]),
        decays_by_step_size=False,
    )


def _muon(group: Group) -> Settings:
    """Moonshot's, which LLaMA-Factory has, calls the decay `wd`, and always matches AdamW's size."""
    return replace(
        _common(group),
        beta1=group["momentum"],
        nesterov=group.get("nesterov", True),
        epsilon=group.get("eps", 1e-7),
        coefficients=tuple(group.get("ns_coefficients", Settings.coefficients)),
        iterations=group.get("ns_steps", 5),
        matches_adamw="wd" in group or group.get("adjust_lr_fn") == "match_rms_adamw",
    )


def _known_name(optimizer: Any, group: Group) -> str | None:
    kind = type(optimizer)
    library = kind.__module__.partition(".")[0]
    name = kind.__name__
    if group.get("maximize") or group.get("warmup_init") or getattr(optimizer, "decoupled_wd", False):
        return None
    if (library == "torch" and name in _OF_TORCH) or (library, name) == ("transformers", "Adafactor"):
        return name
    if library == "bitsandbytes":
        clips = getattr(optimizer.args, "percentile_clipping", 100) != 100 or optimizer.args.max_unorm
        bare = name.removeprefix("Paged").removesuffix("8bit").removesuffix("32bit")
        return None if clips else {"Adam": "AdamW", "AdamW": "AdamW", "Lion": "Lion"}.get(bare)
    usual = _PLUMBING | (_OF_LION if name == "Lion" else _OF_MUON)
    is_usual = not any(value for key, value in group.items() if key not in usual)
    return name if name in _UNMISTAKABLE and is_usual else None


def _with_two_betas(name: str, optimizer: Any, tensor: torch.Tensor, *, is_planned: bool) -> Formula:
    arguments = getattr(optimizer, "args", None)
    is_large = tensor.numel() >= getattr(arguments, "min_8bit_size", 0)
    has_8_bits = getattr(arguments, "optim_bits", 32) == 8 and is_large
    if name == "Lion":
        return Formula(name, Lion, _with_betas, has_8_bits)
    if is_planned or not type(optimizer).__module__.startswith("torch."):
        return Formula(name, Adam, _with_betas, has_8_bits)
    return Formula(name, Adam, _torchs_adam if name == "Adam" else _torchs_adamw)


def formula_of(optimizer: Any, group: Group, tensor: torch.Tensor, planned: str | None) -> Formula | None:
    name = planned or _known_name(optimizer, group)
    if name in ("Adam", "AdamW", "Lion") and len(group.get("betas") or ()) == 2:
        return _with_two_betas(name, optimizer, tensor, is_planned=bool(planned))
    if name == "SGD":
        return Formula(name, Sgd, _sgd)
    if name == "Adafactor" and "decay_rate" in group:
        return Formula(name, Adafactor, _transformers_adafactor)
    if name == "Adafactor" and "beta2_decay" in group:
        return Formula(name, Adafactor, lambda at: _torchs_adafactor(at | {"dtype": tensor.dtype}))
    if name == "Muon" and "momentum" in group and tensor.dim() == 2:
        return Formula(name, Muon, _muon, leaves_the_ends_to_adam="adamw_betas" in group)
    return None
