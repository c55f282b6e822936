"""Rollouts as the sampler drew them, and which of them each trained sequence is."""

import torch

from ..observers.sampling import Generation
from .prompts import Prompts
from .rollout import Rollout, Sequence


def _length(drawn: list[int], fed: list[int], end: int | None) -> int | None:
    """Returns a completion's length, or None if it was cut off.

    A sampler that has another reason to stop a row does not feed the model that row's next draw.
    """
    for at, token in enumerate(drawn):
        is_next_dropped = at + 1 < len(fed) and fed[at + 1] != drawn[at + 1]
        if token == end or is_next_dropped:
            return at + 1
    return None


def rollouts_of(
    generation: Generation, key: tuple[int, int], prompts: Prompts, other_ends: set[int]
) -> list[Rollout]:
    drawn = torch.stack(generation.drawn, dim=1).tolist()
    fed = torch.stack(generation.fed, dim=1).tolist() if generation.fed else [[] for _ in drawn]
    logps = torch.stack(generation.probabilities, dim=1).double().log().tolist()
    had_every_token = torch.stack(generation.had_every_token, dim=1).all(dim=1).tolist()
    rollouts = []
    for row, prompt in enumerate(generation.prompts.tolist()):
        tokens = drawn[row]
        length = _length(tokens, fed[row], prompts.tokenizer.eos)
        if length is None:  # What the sampler made of the last two draws cannot be seen.
            last_two = range(max(len(tokens) - 2, 0), len(tokens))
            length = next((at + 1 for at in last_two if tokens[at] in other_ends), None)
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


def find(sequence: Sequence, rollouts: list[Rollout]) -> Rollout | None:
    """Of equal ones, it takes that of the latest round which has been trained on least."""
    held = [rollout for rollout in rollouts if _holds(sequence, rollout)]
    return max(held, key=lambda rollout: (rollout.round, -len(rollout.trained_in)), default=None)
