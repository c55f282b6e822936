"""Calls a model for one output at each token, whatever kind of model it is."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch


class Outputs(NamedTuple):
    logits: torch.Tensor
    """Of a classifier, its scores before they are pooled."""
    values: torch.Tensor | None = None
    """Of a value head."""
    router_logits: Any = None
    aux_loss: Any = None


def classifier_in(model: torch.nn.Module) -> Any:
    kinds = ((module, type(module).__name__) for module in model.modules())
    found = (
        one for one, kind in kinds if kind.endswith("ForSequenceClassification") and "score" in one._modules
    )
    return next(found, None)


def call(model: torch.nn.Module, classifier: Any, args: Any, kwargs: dict[str, Any]) -> Outputs:
    scores: list[torch.Tensor] = []
    with ExitStack() as hooks:
        if classifier is not None:
            hooks.callback(
                classifier.score.register_forward_hook(lambda *call: scores.append(call[2])).remove
            )
        output = model(*args, **kwargs)
    if isinstance(output, Mapping):
        logits = scores[-1] if scores else output["logits"]
        found = Outputs(logits, None, output.get("router_logits"), output.get("aux_loss"))
    elif isinstance(output, tuple):
        found = Outputs(output[0], output[2] if hasattr(model, "v_head") else None)
    else:
        found = Outputs(output)
    ids: Any = kwargs.get("input_ids", args[0] if args else None)
    # Prompt tuning puts tokens of its own first.
    if found.logits.dim() == 3 and found.logits.shape[1] > ids.shape[1]:
        return found._replace(logits=found.logits[:, -ids.shape[1] :])
    return found
