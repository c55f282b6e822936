"""The ledger of tokens, on packings that are made here."""

import random

import pytest

from acceptance.probe import wire
from acceptance.probe.rows.documents import Fed, Ledger

END, LIMIT = "$", 16


def documents(seed, alphabet="abcdefghijklmnopqrstuvwxyz"):
    generator = random.Random(seed)
    return ["".join(generator.choices(alphabet, k=generator.choice([1, 5, 23, 60]))) + END for _ in range(12)]


def blocks(texts, step=LIMIT):
    joined = "".join(texts)
    return [joined[at : at + LIMIT] for at in range(0, len(joined), step)]


def accounted(texts, sequences, *, lacks_first=False):
    ledger = Ledger(texts)
    ledger.enter([Fed(text, f"sequence {at}", lacks_first) for at, text in enumerate(sequences)])
    return ledger.facts(LIMIT, wire.Rounds(most_tokens=LIMIT, shared=0))


def problems(facts):
    return {kind for kind in ("cut", "gaps", "unterminated", "unexplained") if getattr(facts, kind).count}


@pytest.mark.parametrize("seed", range(20))
def test_two_shuffled_epochs_of_differently_packed_documents_see_each_token_twice(seed):
    texts = documents(seed)
    sequences = blocks(texts) + blocks(texts[::-1])
    random.Random(seed).shuffle(sequences)
    facts = accounted(texts, sequences)
    wrong = sum(abs(times - 2) * tokens for times, tokens in facts.times.items())
    assert sum(times * tokens for times, tokens in facts.times.items()) == 2 * sum(map(len, texts))
    assert (wrong <= 2 * facts.doubtful, facts.doubtful < 4 * LIMIT, problems(facts)) == (True, True, set())


@pytest.mark.parametrize("seed", range(20))
def test_text_that_repeats_itself_is_in_doubt_and_not_at_fault(seed):
    texts = documents(seed, "aaaaaaaaaaaaaaab")
    facts = accounted(texts, blocks(texts))
    assert (facts.times.get(0, 0) <= facts.doubtful, problems(facts)) == (True, set())


def test_a_start_token_in_the_place_of_each_first_token_leaves_no_gap():
    texts = documents(3)
    facts = accounted(texts, [text[1:] for text in blocks(texts) if text[1:]], lacks_first=True)
    assert (facts.times, problems(facts)) == ({1: sum(map(len, texts))}, set())


@pytest.mark.parametrize(
    ("packed", "problem"),
    [
        (lambda texts: blocks(texts, LIMIT + 1), "gaps"),
        (lambda texts: blocks([text[:-1] for text in texts]), "unterminated"),
        (lambda texts: [text[::-1] for text in blocks(texts)], "unexplained"),
        (lambda texts: [text[:LIMIT] for text in texts], "cut"),
    ],
    ids=range(4),
)
def test_each_way_to_lose_text_is_named(packed, problem):
    texts = documents(0)
    assert problem in problems(accounted(texts, packed(texts)))
