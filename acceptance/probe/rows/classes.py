"""Holds a classifier's labels against the classes that its rows have."""

from typing import Any

from ..encoding import IGNORED
from .corpus import Corpus
from .sequences import Sequence
from .turns import Match, squash


def as_text(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row as a classifier reads it. Of a chat, that is the first prompt."""
    if "messages" not in row:
        return row
    return {"text": next(message["content"] for message in row["messages"] if message["role"] == "user")}


def _token_ends(corpus: Corpus, sequence: Sequence) -> dict[int, int]:
    """Returns, for each place of a token of the text, how many squashed characters end with it."""
    tokenizer = corpus.tokenizer
    places = [
        place
        for place, token in enumerate(sequence.ids)
        if sequence.attended[place] and (not tokenizer.is_special(token) or tokenizer.is_unknown(token))
    ]
    ids = [sequence.ids[place] for place in places]
    return {place: len(squash(tokenizer.decode(ids[: count + 1]))) for count, place in enumerate(places)}


def _has_its_tags(corpus: Corpus, row: dict[str, Any], sequence: Sequence, labels: list[int]) -> bool:
    """Each word's first token has its tag, or else each word's last. Other tokens may have any, or none."""
    ends = _token_ends(corpus, sequence)
    if any(label != IGNORED for place, label in enumerate(labels) if place not in ends):
        return False
    pending = list(ends)
    at_first = True
    at_last = True
    for count, tag in enumerate(row["labels"], 1):
        word_end = len(corpus.of_text(" ".join(row["tokens"][:count])).text)
        of_word: list[int] = []
        while pending and not (of_word and ends[of_word[-1]] >= word_end):
            of_word.append(pending.pop(0))
        if of_word:
            at_first &= labels[of_word[0]] == tag
            at_last &= labels[of_word[-1]] == tag
    return at_first or at_last


def is_mislabelled(corpus: Corpus, match: Match, sequence: Sequence, labels: list[int]) -> bool:
    """Of rows with the same text, it may have the labels of any."""
    for row in (corpus.rows[variant] for variant in corpus.variants[match.row]):
        if "label" in row and labels != [row["label"]]:
            continue
        if "labels" in row and not _has_its_tags(corpus, row, sequence, labels):
            continue
        return False
    return True
