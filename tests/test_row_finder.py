from hypothesis import given
from hypothesis import strategies as st

from acceptance.probe.analyses.row_finder import RowFinder, squash

ROWS = [
    ("Is it red?", "a"),
    ("Is it red?", "a bit"),
    ("Is it red? Or blue?", "No"),
    ("Name a cat", "Tom " * 30),
]


def finder():
    return RowFinder([((False, squash(prompt)), (True, squash(answer))) for prompt, answer in ROWS])


def rendered(prompt, answer):
    head, tail = squash(f"user {prompt} assistant"), squash(answer)
    return head + tail, "0" * len(head) + "1" * len(tail)


@given(st.lists(st.integers(0, len(ROWS) - 1), min_size=1, max_size=5))
def test_packed_rows_are_found_in_order_even_when_they_resemble_each_other(order):
    text, marks = map("".join, zip(*(rendered(*ROWS[index]) for index in order), strict=True))
    matches = finder().find(text, marks)
    assert [match.row for match in matches] == order
    assert all(set(marks[a:b]) == {str(int(answer))} for match in matches for answer, a, b in match.spans)


def test_a_row_that_was_cut_short_is_found_and_marked():
    text, marks = rendered(*ROWS[3])
    (match,) = finder().find(text[:40], marks[:40])
    assert (match.row, match.complete) == (3, False)


def test_rows_that_cannot_be_told_apart_stand_for_each_other():
    rows = RowFinder([((False, "Summarise:" + "text" * 20 + end), (True, "Done")) for end in "abc"])
    (match,) = rows.find(*rendered("Summarise:" + "text" * 10, "Done"))
    assert (match.row, match.alike) == (0, 3)


def test_other_text_is_no_row():
    assert finder().find(*rendered("Something else", "entirely")) == []
