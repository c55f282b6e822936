import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acceptance.probe.rows.readings import TemplateGaps
from acceptance.probe.rows.row_finder import RowFinder
from acceptance.probe.rows.turns import ANSWER, SYSTEM, USER, squash

TEMPLATES = {
    "plain": {SYSTEM: ("System:", ""), USER: ("Human:", ""), ANSWER: ("Assistant:", "</s>")},
    "chatml": {
        role: (f"<|im_start|>{name}", "<|im_end|>")
        for role, name in ((SYSTEM, "system"), (USER, "user"), (ANSWER, "assistant"))
    },
}
ROWS = [
    ((USER, squash(prompt)), (ANSWER, squash(answer)))
    for prompt, answer in [
        ("Is it red?", "a"),
        ("Is it red?", "a bit"),
        ("Is it red? Or blue?", "No"),
        ("Name a cat", "Tom " * 30),
    ]
]


def rendered(*rows, template="plain", masked=True):
    text = marks = ""
    for role, part in (turn for row in rows for turn in row):
        before, after = TEMPLATES[template][role]
        text += before + part + after
        marks += str(int(not masked)) * len(before) + str(int(role == ANSWER or not masked)) * len(
            part + after
        )
    return text, marks


def ordinary(number):
    roles = [[USER, ANSWER], [SYSTEM, USER, ANSWER, USER, ANSWER]][number % 2]
    return tuple((role, f"{number}zq{at}xj{number}") for at, role in enumerate(roles))


def taught(rows, sequences, known=None):
    finder = RowFinder(rows)
    examples = [(row, rendered(row, template=known)[0]) for row in map(ordinary, (0, 1)) if known]
    finder.learn((text for text, _ in sequences), examples)
    return finder


WORDS = [
    *"abHmns:<|",
    "Human:",
    "Assistant:",
    "user",
    "assistant",
    "<|im_end|>",
    "<|im_start|>",
    "</s>",
    "é多",
]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join)


@st.composite
def data_files(draw):
    """Few texts, some of them parts of others, so that rows repeat and hold each other."""
    texts = draw(st.lists(TEXTS, min_size=2, max_size=6, unique=True))
    text = st.sampled_from([*texts, texts[0] + texts[1], texts[1] + texts[0]])
    exchange = st.tuples(st.tuples(st.just(USER), text), st.tuples(st.just(ANSWER), text))
    row = st.tuples(
        st.lists(st.tuples(st.just(SYSTEM), text), max_size=1), st.lists(exchange, min_size=1, max_size=2)
    ).map(lambda parts: (*parts[0], *(turn for both in parts[1] for turn in both)))
    return draw(st.lists(row, min_size=1, max_size=12))


@settings(max_examples=300)
@given(data_files(), st.sampled_from(list(TEMPLATES)), st.booleans(), st.booleans())
def test_each_row_is_recognised_unless_another_is_rendered_alike(rows, template, masked, known):
    """A template that is not known is learnt, from a few ordinary rows among the others."""
    rows = rows if known else [*rows, *map(ordinary, range(4))]
    sequences = [rendered(row, template=template, masked=masked) for row in rows]
    finder = taught(rows, sequences, known and template)
    for row, sequence in zip(rows, sequences, strict=True):
        (match,) = finder.find(*sequence)
        twins = {other for other, own in zip(rows, sequences, strict=True) if own[0] == sequence[0]}
        assert match.known == (len(twins) == 1) if known else len(twins) == 1 or not match.known
        if match.known:
            assert (rows[match.row], match.complete, match.alike) == (row, True, rows.count(row))
            assert all("0" not in sequence[1][a:b] for role, a, b in match.spans if role == ANSWER)
            assert not masked or all(
                "1" not in sequence[1][a:b] for role, a, b in match.spans if role != ANSWER
            )


@given(st.lists(st.lists(st.sampled_from(ROWS), min_size=1, max_size=5), min_size=1, max_size=4))
def test_packed_rows_are_found_in_order_even_when_they_resemble_each_other(packs):
    sequences = [rendered(*pack) for pack in packs]
    finder = taught(ROWS, sequences)
    for pack, (text, marks) in zip(packs, sequences, strict=True):
        matches = finder.find(text, marks)
        assert [ROWS[match.row] for match in matches] == pack
        assert all(set(marks[a:b]) == {str(role)} for match in matches for role, a, b in match.spans)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("masked", [True, False])
def test_rows_of_one_letter_are_not_taken_for_the_templates_words(template, masked):
    rows = [((USER, chr(letter)), (ANSWER, chr(letter + 1))) for letter in range(ord("a"), ord("z"))]
    sequences = [rendered(row, template=template, masked=masked) for row in rows]
    finder = taught(rows, sequences)
    assert [match.row for one in sequences for match in finder.find(*one)] == list(range(len(rows)))


def test_a_row_that_was_cut_short_is_found_and_marked():
    text, marks = rendered(ROWS[3])
    (match,) = RowFinder(ROWS).find(text[:40], marks[:40])
    assert (match.row, match.complete, match.known) == (3, False, True)


def test_a_row_that_lost_a_turn_is_found_without_it():
    row = ((SYSTEM, "Bebrief."), *ROWS[3])
    (match,) = RowFinder([row, *ROWS[:3]]).find(*rendered(ROWS[3]))
    assert (match.row, match.complete, match.turns) == (0, False, (1, 2))


@pytest.mark.parametrize("count", [3, 300])
def test_rows_that_are_cut_before_they_differ_are_unknown(count):
    rows = [((USER, "Summarise:" + "text" * 20 + str(end)), (ANSWER, "Done")) for end in range(count)]
    (match,) = RowFinder(rows).find(*rendered(((USER, "Summarise:" + "text" * 10), (ANSWER, "Done"))))
    assert not match.known


def test_other_text_is_no_row():
    assert RowFinder(ROWS).find(*rendered(((USER, "Somethingelse"), (ANSWER, "entirely")))) == []


def test_a_sequence_meets_few_rows_however_many_share_its_system_prompt(monkeypatch):
    draw, tried, placements = random.Random(0), [], TemplateGaps._placements
    rows = [((SYSTEM, "Behelpful." * 20), (USER, f"{draw.random()}?"), (ANSWER, "Yes")) for _ in range(2000)]
    monkeypatch.setattr(TemplateGaps, "_placements", lambda *args: tried.append(1) or placements(*args))
    finder = RowFinder(rows)
    assert [finder.find(*rendered(row))[0].row for row in rows] == list(range(2000))
    assert len(tried) <= 2 * len(rows)
