"""Rollouts as the sampler drew them, and which of them each trained sequence is."""

from dataclasses import replace

import torch

from ..observers.sampling import Generation
from ..subject.tokenizer import Tokenizer
from .prompts import Prompts
from .rollout import Rollout, Sequence

_TELLING = 8
"""So many tokens are not the same by chance."""


def _length(drawn: list[int], fed: list[int], ends: set[int | None]) -> int | None:
    """Returns a completion's length, or None if it was cut off.

    A sampler that has another reason to stop a row does not feed the model that row's next draw.
    """
    for at, token in enumerate(drawn):
        is_next_dropped = at + 1 < len(fed) and fed[at + 1] != drawn[at + 1]
        if token in ends or is_next_dropped:
            return at + 1
    return None


def _lists(generation: Generation) -> tuple[list[list[int]], list[list[int]]]:
    """Returns each row's draws, and what it was fed."""
    drawn = torch.stack(generation.drawn, dim=1).tolist()
    return drawn, torch.stack(generation.fed, dim=1).tolist() if generation.fed else [[] for _ in drawn]


def end_tokens(
    generations: list[Generation], tokenizer: Tokenizer, of_the_model: set[int]
) -> set[int | None]:
    """Returns the tokenizer's end token, and any other after which the sampler stops and never goes on."""
    stops = set(of_the_model)
    goes_on: set[int] = set()
    for generation in generations:
        for drawn, fed in zip(*_lists(generation), strict=True):
            length = _length(drawn, fed, {tokenizer.eos})
            if length:
                stops.add(drawn[length - 1])
            followed = range(min(length or len(drawn), len(fed)) - 1)
            goes_on.update(drawn[at] for at in followed if fed[at + 1] != tokenizer.pad)
    return {tokenizer.eos, *(token for token in stops - goes_on if tokenizer.is_special(token))}


def rollouts_of(
    generation: Generation, key: tuple[int, int], prompts: Prompts, ends: set[int | None]
) -> list[Rollout]:
    drawn, fed = _lists(generation)
    logps = torch.stack(generation.probabilities, dim=1).double().log().tolist()
    had_every_token = torch.stack(generation.had_every_token, dim=1).all(dim=1).tolist()
    rollouts = []
    for row, prompt in enumerate(generation.prompts.tolist()):
        tokens = drawn[row]
        length = _length(tokens, fed[row], ends)
        rollouts.append(
            Rollout(
                prompt=prompts.without_padding(tuple(prompt)),
                completion=tuple(tokens[:length]),
                round=generation.moment,
                has_ended=length is not None,
                sampled_logps=logps[row][:length],
                had_every_token=had_every_token[row],
                generation=key,
            )
        )
    return rollouts


def has_several_turns(rollouts: list[Rollout]) -> bool:
    """Tells whether the sampler went on from one of its own completions, as it does after a tool's answer."""
    prompts = {rollout.prompt for rollout in rollouts}
    lengths = set(map(len, prompts))
    starts = {one.prompt + one.completion[:_TELLING] for one in rollouts if len(one.completion) >= _TELLING}
    return any(prompt[: length + _TELLING] in starts for prompt in prompts for length in lengths)


def _holds(sequence: Sequence, rollout: Rollout) -> bool:
    start = len(rollout.prompt)
    if rollout.round > sequence.moment or sequence.tokens[:start] != rollout.prompt:
        return False
    rest = sequence.tokens[start : start + len(rollout.completion)]
    if rest != rollout.completion[: len(rest)]:
        return False
    # The model need not be given the last token, nor what is masked anyway.
    is_masked = not rollout.has_ended and not any(sequence.attended[start:])
    return is_masked or len(rest) >= len(rollout.completion) - 1


def _without_padding(rollout: Rollout, pad: int | None) -> Rollout:
    """The sampler's probabilities were in another context, so they are left out."""
    kept = tuple(token for token in rollout.completion if token != pad)
    removed = len(rollout.completion) - len(kept)
    return replace(rollout, completion=kept, sampled_logps=None, padding_removed=removed)


def find(sequence: Sequence, rollouts: list[Rollout], pad: int | None) -> Rollout | None:
    """Of equal ones, it takes that of the latest round which has been trained on least.

    A random model samples the padding token, and some trainers take every such token out of a completion.
    """
    held = [rollout for rollout in rollouts if _holds(sequence, rollout)]
    if held:
        return max(held, key=lambda rollout: (rollout.round, -len(rollout.trained_in)))
    for rollout in reversed(rollouts):
        if pad in rollout.completion[:-1] and _holds(sequence, cleaned := _without_padding(rollout, pad)):
            vars(rollout).update(vars(cleaned))
            return rollout
    return None
