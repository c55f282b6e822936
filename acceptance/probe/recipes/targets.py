"""Which of a model's modules an adapter can be put on."""

import re
from typing import Any

import torch

from ..job import Job
from ..subject.roles import has_role, is_idle


def _also_routes(module: torch.nn.Module) -> bool:
    """Such a linear layer returns its choice of experts too, which peft's wrapper cannot take."""
    return type(module).__name__.endswith("Router")


def _would_train(job: Job, name: str, module: torch.nn.Module) -> bool:
    if (
        is_idle(name, job.unreached, images=job.has_images)
        or has_role(name, "read-directly")
        or _also_routes(module)
    ):
        return False
    return not has_role(name, "new-head")  # It is trained whole.


def linear_layers(job: Job, model: torch.nn.Module) -> dict[str, bool]:
    """Returns each but the head, and whether an adapter on it would train."""
    head = model.get_output_embeddings()
    return {
        name: _would_train(job, name, module)
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D") and module is not head
    }


def ensure_targets_exist(model: torch.nn.Module, config: dict[str, Any]) -> None:
    """Raises ValueError if `target_modules` names nothing. Fused experts answer to their parts' names."""
    targets = config.get("target_modules")
    if not targets or str(targets).lower() == "all-linear" or config.get("target_parameters"):
        return
    names = [name for name, _ in model.named_modules()]
    if any(name.endswith(".experts") for name in names):
        return
    if isinstance(targets, str):
        found = any(re.fullmatch(targets, name) for name in names)
    else:
        found = any(f".{name}".endswith(f".{target}") for name in names for target in targets)
    if not found:
        raise ValueError(f"no module of the model matches the target_modules {targets}")
