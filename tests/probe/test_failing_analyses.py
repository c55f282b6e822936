"""Each analysis raises in turn. tests/test_standing_down.py judges the facts that this leaves."""

from dataclasses import replace

import pytest

from acceptance.checks.applicability import wanted
from acceptance.probe.analyses.registry import ANALYSES, in_order
from tests.probe.rank import Case

in_order([])  # It finds the analyses.


@pytest.mark.parametrize("name", list(ANALYSES))
def test_the_rank_finishes_with_the_error_in_the_place_of_the_fact(tmp_path, monkeypatch, name):
    def fail(_replayer):
        raise RuntimeError("planted")

    monkeypatch.setitem(ANALYSES, name, replace(ANALYSES[name], measure=fail))
    case = Case(tmp_path, depth="standard", args={"max_steps": 2})
    others = [
        other for other in in_order(wanted(case.plan, "train")) if name not in (other, *ANALYSES[other].needs)
    ]
    facts = case.launch(analyses=[name, *others])
    assert (facts.state, getattr(facts, name)) == ("finished", None)
    assert facts.errors == {name: "RuntimeError: planted"}
