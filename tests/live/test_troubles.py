"""A healthy wheel, on a host or under a probe that lets it down. tests/test_blame.py has the gate's side."""

import pytest

from benchmarks.troubles import TROUBLES, outcome, run

pytestmark = [pytest.mark.live, pytest.mark.slow]


@pytest.mark.parametrize("name", TROUBLES)
def test_it_is_inconclusive_with_the_cause_and_the_cure(tmp_path, name):
    run(name, tmp_path)
    status, message = outcome(tmp_path)
    assert (status, [words for words in TROUBLES[name] if words not in message]) == ("inconclusive", []), (
        message
    )
