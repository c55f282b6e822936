"""The names of peft's LoraConfig."""

from typing import Any

from acceptance.contracts.expected import Adapter
from acceptance.recipes._recipe import Arguments

PROMPT_KINDS = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING", "CPT")
"""The adapters that add tokens, and change no layer."""
DORA = "DoRA treats its weight norm as a constant, so its gradient is not the slope."
REWRITES = "The adapter's initialisation rewrites the base weights."
STARTED = "The adapter changes the logits before training begins."
_AT_ZERO = {True: True, "gaussian": True, False: False, "pissa": False, "olora": False, "loftq": False}
_PLACES = ("exclude_modules", "layers_to_transform", "layers_pattern")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def adapter_of(config: Arguments, *, whole: bool = True) -> Adapter:
    """Unless it is the `whole` config, what it leaves out is not peft's default, but unknown."""
    start = config.get("init_lora_weights", True if whole else None)
    targets = config.get("target_modules")
    return Adapter(
        rank=config.get("r"),
        alpha=config.get("lora_alpha"),
        stabilised=config.get("use_rslora", False if whole else None),
        dropout=config.get("lora_dropout"),
        targets="all-linear" if str(targets).lower() == "all-linear" else targets,
        excluded=config.get("exclude_modules") or "",
        parameters=_listed(config.get("target_parameters")),
        layers=_listed(config.get("layers_to_transform")),
        layer_lists=_listed(config.get("layers_pattern")),
        ranks=config.get("rank_pattern") or {},
        alphas=config.get("alpha_pattern") or {},
        copies=_listed(config.get("modules_to_save")) if whole or "modules_to_save" in config else None,
        dora=config.get("use_dora", False if whole else None),
        starts_at_zero=_AT_ZERO.get(start if isinstance(start, bool) else str(start).partition("_")[0]),
        ties=bool(config.get("ensure_weight_tying")),
    )


def kind_of(config: Arguments) -> str:
    return str(config.get("peft_type", "LORA")).upper()


def with_defaults(config: Arguments) -> Arguments:
    kind = kind_of(config)
    if kind == "LORA":
        return {"r": 8, "lora_alpha": 24, "lora_dropout": 0.0, "target_modules": "all-linear"} | config
    usual: Arguments = {"num_virtual_tokens": 8} if kind in PROMPT_KINDS else {}
    usual |= {"target_modules": "all-linear"} if kind in ("LOHA", "LOKR") else {}
    return usual | config | {"peft_type": kind}


def held_by_setup(adapter: Adapter, config: Arguments) -> set[str]:
    names = {"r", "rank_pattern", "lora_dropout", "modules_to_save", "use_dora"}
    names |= {"lora_alpha", "alpha_pattern", "use_rslora"} if adapter.alpha is not None else set()
    names |= {"target_modules", "target_parameters", *_PLACES} if adapter.targets is not None else set()
    return names | ({"init_lora_weights"} if isinstance(config.get("init_lora_weights"), bool) else set())


def patterns(config: Arguments) -> list[str]:
    """Those of its values that peft takes for regular expressions."""
    whole = (config.get(key) for key in ("target_modules", "exclude_modules"))
    keys = (
        key
        for name in ("rank_pattern", "alpha_pattern")
        if isinstance(config.get(name), dict)
        for key in config[name]
    )
    return [*(value for value in whole if isinstance(value, str)), *keys]
