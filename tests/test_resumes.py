"""Resuming the main launch's checkpoint, with a second start only where it could change the verdict."""

import copy

import pytest

from acceptance.checks.judge import case_facts
from acceptance.checks.resume import needs_control
from tests.test_judge import Case


@pytest.fixture
def case(recorded):
    return Case(recorded / "healthy/zero-1", "zero2")


def wants_control(case):
    return needs_control(case_facts(case.evidence, case.plan, case.plan.policy))


def add_control(case):
    """A second start that went just as the first."""
    control = case.phases["interrupt"] = copy.deepcopy(case.phases["train"])
    control.launch.phase, control.launch.ending = "interrupt", "interrupted"
    control.ranks[0].phase, control.ranks[0].steps = "interrupt", control.ranks[0].steps[:1]
    return control.ranks[0]


def test_a_run_that_resumes_exactly_takes_no_second_start(case):
    assert sorted(case.phases) == ["layers", "reload", "resume-1", "resume-2", "train"]
    assert (case.status, wants_control(case)) == ("passed", False)
    assert case.phases["resume-1"].launch.ending == "interrupted"


@pytest.mark.parametrize(("noisy", "status"), [(False, "rejected"), (True, "passed")])
def test_a_drift_is_judged_only_beside_a_second_start(case, noisy, status):
    case.rank(0, "resume-2").final_distance = 0.4
    assert (case.status, wants_control(case)) == ("inconclusive", True)
    control = add_control(case)
    control.saved_state.next_gradient += "other" * noisy
    assert (case.status, wants_control(case)) == (status, False)


def test_other_rows_are_rejected_and_a_second_start_says_why(case):
    case.rank(0, "resume-1").steps[0].batches_digest = "other"
    assert (case.check("resume.data").status, wants_control(case)) == ("failed", True)
    add_control(case).steps[0].batches_digest = "a third"
    assert "Seed the shuffle" in case.check("resume.data").message


def test_state_that_the_main_launch_saved_must_come_back(case):
    case.rank().saved_state.parts["adapter"] = "other"
    assert "Resumed from step 1, these differ" in case.check("resume.state").message


@pytest.mark.parametrize("lose", ["saved_state", "checkpoint"])
def test_an_absent_handover_never_passes(case, lose):
    setattr(case.rank() if lose == "saved_state" else case.phases["train"].launch, lose, None)
    assert case.status == "inconclusive"
