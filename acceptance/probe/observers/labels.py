"""A batch's labels beside its tokens, from each of the forms in which trainers keep them."""

from collections.abc import Mapping
from typing import Any

import torch

from ..encoding import IGNORED


def widened(labels: torch.Tensor | None, ids: torch.Tensor, kept: Any) -> torch.Tensor | None:
    """With `logits_to_keep`, labels are given only for the places whose logits are kept."""
    if labels is None or labels.dim() != 2 or labels.shape[1] >= ids.shape[1] or kept is None:
        return labels
    every = torch.arange(ids.shape[1])
    places = every[kept.cpu()] if torch.is_tensor(kept) else every[-labels.shape[1] :]
    whole = torch.full_like(ids, IGNORED)
    whole[:, places[:-1] + 1] = labels[:, 1:]
    return whole


def _answers(inputs: Mapping[str, Any], side: str) -> list[torch.Tensor]:
    if (labels := inputs.get(f"{side}_labels")) is not None:
        return [row[row != IGNORED] for row in labels]
    rows = zip(inputs[f"{side}_input_ids"], inputs[f"{side}_attention_mask"], strict=True)
    return [ids[mask != 0] for ids, mask in rows]


def announced(inputs: Any, ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    """From what a Trainer was handed. With its own loss, it never shows the model the labels."""
    if not isinstance(inputs, Mapping):
        return None
    if isinstance(labels := inputs.get("labels"), torch.Tensor):
        return labels.to("cpu", copy=True) if labels.shape == ids.shape else None
    if isinstance(answers := inputs.get("completion_mask"), torch.Tensor) and answers.shape == ids.shape:
        return ids.masked_fill(answers.cpu() == 0, IGNORED)
    if mask is None or not inputs.keys() >= {"chosen_input_ids", "rejected_input_ids"}:
        return None
    # Each sequence ends with its answer, or with as much of it as fits.
    labels, answers = (
        torch.full_like(ids, IGNORED),
        [*_answers(inputs, "chosen"), *_answers(inputs, "rejected")],
    )
    for row, answer in enumerate(answer.cpu() for answer in answers if len(answers) == len(ids)):
        places = mask[row].nonzero().flatten()
        sizes = range(min(len(answer), len(places)), 0, -1)
        if size := next((size for size in sizes if ids[row, places[-size:]].equal(answer[:size])), 0):
            labels[row, places[-size:]] = answer[:size]
    return labels if len(answers) == len(ids) else None
