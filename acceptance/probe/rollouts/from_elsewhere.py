"""Rollouts whose sampling was not seen, as from an inference server. They are read off the micro-batches."""

from collections import defaultdict

from ..blame import NotUnderstoodError
from ..objectives import Sampler
from ..observers.sampling import Moment
from ..rows.text_index import shared_start
from .prompts import Prompts
from .rollout import Rollout, Sequence, Tokens

_NO_ROW = (
    "The sampling was not seen, and a sequence holds no prompt of the case's data, so there is no telling "
    "where its completion begins. Train on the rows that the script is given."
)
_CUT_AWAY = (
    "The sampling was not seen, and the model was not given all of a truncated completion, so its reward is "
    "not known. Switch the masking of truncated completions off."
)
_SHIFTED = (
    "The sampling was not seen, and the model was not given a completion's last token, so its reward is not "
    "known. Call the model on the whole sequence."
)


def _prompt_lengths(sequences: list[Sequence], prompts: Prompts) -> list[int]:
    """A prompt is the model's template for a row. In any other, all prompts end with the same tokens."""
    lengths: dict[int, int] = {}
    ends: dict[int, int] = {}
    for at, sequence in enumerate(sequences):
        row = prompts.row_of(sequence.tokens)
        if row is None:
            raise NotUnderstoodError(_NO_ROW)
        rendered = prompts.by_template(row)
        if rendered and sequence.tokens[: len(rendered)] == rendered:
            lengths[at] = len(rendered)
        else:
            ends[at] = prompts.end_of_text(sequence.tokens, row)
    tails = [sequences[at].tokens[end:] for at, end in ends.items()]
    shared = shared_start(
        min(map(len, tails), default=0), lambda size: len({tail[:size] for tail in tails}) == 1
    )
    # All completions may begin alike too. Then only the trainer's own choice tells the two apart.
    first_learnt = (
        sequences[at].learnt.index(True) + 1 - end for at, end in ends.items() if any(sequences[at].learnt)
    )
    shared = max(min([shared, *first_learnt]), 0)
    lengths |= {at: end + shared for at, end in ends.items()}
    return [lengths[at] for at in range(len(sequences))]


def _completion(sequence: Sequence, start: int, prompts: Prompts, sampler: Sampler) -> Tokens:
    tokens = sequence.tokens[start:]
    attended = sequence.attended[start:]
    if sequence.learnt and sequence.learnt[-1]:
        raise NotUnderstoodError(_SHIFTED)
    if not any(attended):
        if len(tokens) < (sampler.max_completion_length or 0):
            raise NotUnderstoodError(_CUT_AWAY)
        return tokens[: sampler.max_completion_length]
    length = len(attended) - attended[::-1].index(True)
    if prompts.tokenizer.eos in tokens[: length + 1] and length != sampler.max_completion_length:
        length += 1  # An end token that is also the padding token may be hidden.
    if prompts.tokenizer.eos in tokens[:length]:
        return tokens[: tokens.index(prompts.tokenizer.eos) + 1]
    return tokens[:length]


def _rounds(sequences: list[Sequence], sampler: Sampler) -> dict[Moment, tuple[Moment, bool]]:
    """Returns for each micro-batch its round's first, and whether it is of a later iteration."""
    moments = sorted({sequence.moment for sequence in sequences})
    size = sampler.batches_per_round or max(at for _, at in moments) + 1
    span = size * (sampler.iterations or 1)
    return {moment: (moments[at - at % span], at % span >= size) for at, moment in enumerate(moments)}


def read_off(
    sequences: list[Sequence], prompts: Prompts, sampler: Sampler, other_ends: set[int]
) -> list[Rollout | None]:
    """Takes the sequences of all ranks, in the order of time, and returns each one's rollout."""
    rounds = _rounds(sequences, sampler)
    known: dict[tuple[Moment, Tokens, Tokens], list[Rollout]] = defaultdict(list)
    found: list[Rollout | None] = []
    for sequence, start in zip(sequences, _prompt_lengths(sequences, prompts), strict=True):
        moment, is_repeated = rounds[sequence.moment]
        prompt = sequence.tokens[:start]
        completion = _completion(sequence, start, prompts, sampler)
        equal = known[moment, prompt, completion]
        if not is_repeated:
            has_ended = bool({*completion[-1:]} & {prompts.tokenizer.eos, *other_ends})
            equal.append(Rollout(prompt, completion, moment, has_ended))
        rollout = min(equal, key=lambda one: len(one.trained_in), default=None)
        if rollout:
            rollout.trained_in.append(sequence.moment[0])
        found.append(rollout)
    return found
