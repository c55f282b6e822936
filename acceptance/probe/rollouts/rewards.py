"""Calls the case's reward functions as TRL does, on completions that the probe has decoded itself."""

import asyncio
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..blame import NotUnderstoodError
from ..replaying.passes import Passes
from ..user_functions import BUILT_IN
from .prompts import Prompts, messages_of
from .rollout import Rollout

_OWN_REWARD = (
    "The script did not use the built-in reward, and the case names no other. Name the script's under "
    "'reward', as FILE:FUNCTION, or take `from train_acceptance import reward`."
)
_NO_REWARD = "A completion got no finite reward, and trainers differ there. Give it one."


def _ignore(*_args: object, **_kwargs: object) -> None:
    """Stands for the functions through which a reward logs."""


def _arguments(
    rollouts: list[Rollout], texts: list[str], prompts: Prompts, *, as_messages: bool
) -> dict[str, Any]:
    rows = []
    for rollout in rollouts:
        row = prompts.row_of(rollout.prompt)
        rows.append({"prompt": prompts.tokenizer.text(rollout.prompt)} if row is None else prompts.rows[row])
    keys = dict.fromkeys(key for row in rows for key in row if key != "prompt")
    columns = {key: [row.get(key) for row in rows] for key in keys}
    given = [messages_of(row) if as_messages else messages_of(row)[-1]["content"] for row in rows]
    return columns | {
        "prompts": given,
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if as_messages else texts,
        "completion_ids": [list(rollout.completion) for rollout in rollouts],
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _scores(arguments: dict[str, Any], function: Callable[..., Any]) -> list[float]:
    """A function may leave a completion to the others, with None."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters} | {
            "completions": arguments["completions"]
        }
    result = function(**arguments)
    scores = asyncio.run(result) if inspect.iscoroutine(result) else result
    if len(scores) != len(arguments["completions"]):
        raise ValueError(f"it gave {len(scores)} rewards for {len(arguments['completions'])} completions")
    return [math.nan if score is None else float(score) for score in scores]


def _scores_of(
    entry: str, passes: Passes, rollouts: list[Rollout], texts: list[str], prompts: Prompts
) -> torch.Tensor:
    """A script that applies the template itself has text, though its prompts look like a chat."""

    def call(as_messages: bool) -> torch.Tensor:
        arguments = _arguments(rollouts, texts, prompts, as_messages=as_messages)
        return torch.tensor(passes.training.functions.call(entry, partial(_scores, arguments)))

    as_messages = prompts.looks_like_a_chat(rollouts[0].prompt)
    try:
        scores = call(as_messages)
    except NotUnderstoodError as error:
        as_messages = not as_messages
        try:
            scores = call(as_messages)
        except NotUnderstoodError:
            raise error from None
    if not torch.allclose(scores, call(as_messages), equal_nan=True):
        raise NotUnderstoodError(
            f"The reward {entry.rpartition(':')[2]} gave other values when it was called again. Make it "
            "depend on its arguments alone."
        )
    return scores


def ensure_reward_is_known(passes: Passes) -> None:
    calls = passes.training.functions.namespaces.get(BUILT_IN, {}).get("calls", 0)
    if not any(passes.peers.gather(calls)) and passes.job.rewards == ["built-in"]:
        raise NotUnderstoodError(_OWN_REWARD)


def add_rewards(
    passes: Passes, rollouts: list[Rollout], prompts: Prompts, weights: tuple[float, ...]
) -> None:
    """Gives each rollout of one round the weighted sum of the functions' rewards."""
    entries = [f"{BUILT_IN}:reward" if entry == "built-in" else entry for entry in passes.job.rewards]
    if weights and len(weights) != len(entries):
        raise NotUnderstoodError(
            f"There are {len(weights)} reward weights, and the case names {len(entries)} reward(s). "
            "List each under 'reward', in the script's order."
        )

    def totals(texts: list[str]) -> list[float]:
        scores = torch.stack([_scores_of(entry, passes, rollouts, texts, prompts) for entry in entries])
        if scores.isnan().all(dim=0).any() or scores.isinf().any():
            raise NotUnderstoodError(_NO_REWARD)
        return list((scores.double() * torch.tensor(weights or [1.0])[:, None]).nansum(dim=0).tolist())

    tokenizer = prompts.tokenizer
    texts = [tokenizer.text(rollout.completion) for rollout in rollouts]
    hidden = (tokenizer.eos, tokenizer.pad)
    with_special_tokens = [
        tokenizer.decode([token for token in rollout.completion if token not in hidden])
        for rollout in rollouts
    ]
    usual = totals(texts)
    other = usual if with_special_tokens == texts else totals(with_special_tokens)
    for at, rollout in enumerate(rollouts):
        rollout.reward = usual[at]
        rollout.reward_with_special_tokens = other[at]
