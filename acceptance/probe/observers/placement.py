"""Where the adapter is, and how the optimizer groups its tensors."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from .. import wire
from ..naming import fold
from ..tensors import plain_name, shape_of
from ..weight_files import base_name
from .parameters import Parameters

_INSIDE = re.compile(r"lora_|base_layer|modules_to_save|original_module|token_adapter")
_STARTS_AT_ZERO = re.compile(r"lora_B\.[^.]+\.weight|lora_embedding_A")
_FEW, _MOST = 16, 256


def _name(wrapped: str) -> str:
    return base_name(plain_name(wrapped))


def lora_layers(model: torch.nn.Module) -> list[tuple[str, Any, str]]:
    """Each with its name, once for each adapter that is active in it."""
    return [
        (name, module, adapter)
        for name, module in model.named_modules()
        if hasattr(module, "lora_A") and isinstance(getattr(module, "r", None), dict)
        for adapter in module.r
        if adapter in getattr(module, "active_adapters", module.r)
    ]


def dropout_of(layer: Any, adapter: str) -> float:
    """In evaluation mode, it does nothing."""
    dropout = layer.lora_dropout[adapter] if adapter in layer.lora_dropout else None  # noqa: SIM401
    return float(getattr(dropout, "p", 0.0)) * getattr(dropout, "training", False)


def describe_placement(parameters: Parameters) -> wire.Placement:
    model, alike = parameters.model, defaultdict(list)
    layers = lora_layers(model)
    for name, layer, adapter in layers:
        own, dora = getattr(layer, "parameter_name", None), getattr(layer, "use_dora", {}).get(adapter)
        settings = int(layer.r[adapter]), float(layer.scaling[adapter]), dropout_of(layer, adapter)
        alike[(*settings, bool(dora), bool(own))].append(_name(name) + (f".{own}" if own else ""))
    adapted, head = (
        {id(layer) for _, layer, _ in layers},
        getattr(parameters.peft, "get_output_embeddings", lambda: None)(),
    )
    bare, ends, copies = [], [], []
    for name, module in ((name, one) for name, one in model.named_modules() if not _INSIDE.search(name)):
        inner = (
            module.get_base_layer()
            if hasattr(module, "lora_A") and hasattr(module, "get_base_layer")
            else module
        )
        inner = getattr(inner, "original_module", inner)
        embeds = isinstance(inner, torch.nn.Embedding)
        if embeds or module is head:
            ends.append(_name(name))
        if isinstance(module._modules.get("modules_to_save"), torch.nn.ModuleDict):
            copies.append(_name(name))
        elif id(module) not in adapted and not hasattr(module, "token_adapter"):
            bare += [_name(name)] * (
                embeds or isinstance(inner, torch.nn.Linear) or type(inner).__name__ == "Conv1D"
            )
    factors = (
        e.parameter
        for name, e in parameters.adapter.items()
        if _STARTS_AT_ZERO.search(name) and not e.external
    )
    fused = {name for settings, names in alike.items() if settings[-1] for name in names}
    experts = (
        _name(name)
        for name, tensor in parameters.base.items()
        if len(shape_of(tensor)) == 3 and "expert" in name
    )
    return wire.Placement(
        bare_experts=fold(set(experts) - fused),
        adapted=[
            wire.Adapted(
                modules=fold(names), rank=rank, scaling=scaling, dropout=dropout, dora=dora, fused=fused
            )
            for (rank, scaling, dropout, dora, fused), names in list(alike.items())[:_MOST]
        ],
        bare=fold(bare),
        ends=fold(ends),
        copies=fold(copies),
        started=any(bool(parameters.layout.part(factor)[0].any()) for factor in factors),
    )


class Group(NamedTuple):
    optimizer: torch.optim.Optimizer
    at: int
    names: list[str]
    facts: wire.OptimizerGroup

    @property
    def settings(self) -> dict[str, Any]:
        """Looked up each time, since loading an optimizer's state replaces its groups."""
        return dict(self.optimizer.param_groups[self.at])


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | torch.Tensor) else None


def optimizer_groups(optimizers: list[torch.optim.Optimizer], parameters: Parameters) -> list[Group]:
    named = {id(entry.parameter): name for name, entry in parameters.adapter.items()}
    named |= {id(parameter): name for name, parameter in parameters.unsampled.items()}
    groups: dict[str, Group] = {}
    for optimizer in optimizers:
        for at, group in enumerate(optimizer.param_groups):
            facts = wire.OptimizerGroup(
                tensors=[],
                optimizer=type(getattr(optimizer, "inner", optimizer)).__name__,
                peak=_number(group.get("max_lr") or group.get("initial_lr")),
                betas=[float(beta) for beta in group.get("betas") or ()],
                epsilon=_number(group.get("eps")),
                weight_decay=_number(group.get("weight_decay")),
            )
            if names := [named[id(p)] for p in group["params"] if id(p) in named]:
                # Without a scheduler, groups that start alike may part later.
                apart = at if facts.peak is None and len(optimizer.param_groups) <= _FEW else None
                key = repr((id(optimizer), apart, facts, *map(group.get, ("lr", "amsgrad", "maximize"))))
                groups.setdefault(key, Group(optimizer, at, [], facts)).names.extend(names)
    for own in groups.values():
        own.facts.tensors = fold(own.names)
    return list(groups.values())[:_MOST]
