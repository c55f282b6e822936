"""A pass says what it proves and what it does not."""

import shutil

import pytest

from acceptance.checks.judge import judge_run
from acceptance.contracts.config import Policy
from acceptance.reporting.html import as_html
from acceptance.reporting.summary import as_summary
from tests.conftest import read
from tests.test_gate import configure
from tests.test_judge import Case

GATE = ("gate", "--evidence", "out", "--dist", "dist", "--offline")


def extents(case):
    return {part: extent.extent for part, extent in judge_run(case.evidence).cases[0].judged}


def reason(case, part):
    return getattr(judge_run(case.evidence).cases[0].judged, part).reason


def test_a_full_case_on_several_ranks_is_judged_in_full(recorded):
    assert set(extents(Case(recorded / "healthy/ddp", "llama-3")).values()) == {"full"}


def test_a_smoke_case_says_how_to_get_the_rest(recorded):
    case = Case(recorded / "faults/clipping-is-skipped/control")
    assert [part for part, extent in extents(case).items() if extent == "none"] == [
        "loss",
        "data",
        "resume",
        "ranks",
    ]
    assert "'depth: standard'" in reason(case, "loss")
    assert "'depth: full'" in reason(case, "resume")
    assert "'ranks: 2'" in reason(case, "ranks")


def test_a_waived_failure_proves_nothing(recorded):
    case = Case(recorded / "faults/mean-of-means")
    waive = dict.fromkeys(("loss.replay", "grad.replay", "grad.slope"), "Known")
    case.plan.policy = Policy(waive=waive)
    assert case.check("same.release").status == "failed"
    case.plan.policy = Policy.model_validate({"waive": waive, "same-as": "none"})
    assert (case.status, extents(case)["loss"]) == ("passed", "none")


def test_an_objective_without_a_formula_needs_a_waiver(recorded):
    case = Case(recorded / "faults/advantages-negated")
    assert (case.status, "waive: {loss.judged: REASON}" in case.check("loss.judged").message) == (
        "inconclusive",
        True,
    )
    case.plan.policy.waive = {"loss.judged": "There is no formula"}
    assert (case.status, extents(case)["loss"]) == ("passed", "none")


def test_each_rendering_opens_a_pass_with_its_scope(cli, recorded, tmp_path):
    case = Case(recorded / "faults/clipping-is-skipped/control")
    verdict = judge_run(case.evidence)
    terminal = cli("report", "--evidence", recorded / "faults/clipping-is-skipped/control/out").text
    page = as_html(verdict, [case.evidence]).partition("</style>")[2]
    for text in (terminal, as_summary(verdict).replace("\\", ""), page):
        opening = text[: text.index("job.exit")] if "job.exit" in text else text
        assert "tiny:llama on cpu, fp32, 1 rank, depth smoke" in opening
        assert ("Not judged" in opening, "depth: standard" in opening) == (True, True)


@pytest.mark.parametrize(
    ("policy", "result", "warned"),
    [
        ({}, "PASSED", []),
        ({"tolerances": {"grad.replay": 5e-4}}, "PASSED", []),
        ({"tolerances": {"grad.replay": 1000}}, "WARNED", ["offload/grad.replay"]),
        ({"tolerances": {"loss.falls": 0}}, "WARNED", ["offload/loss.falls"]),
        ({"waive": {"loss.judged": "There is no formula"}}, "WARNED", ["offload/loss.judged"]),
    ],
)
def test_the_statement_warns_of_a_waiver_and_of_a_loosened_tolerance(
    cli, recorded, tmp_path, policy, result, warned
):
    shutil.copytree(recorded / "healthy/offload", tmp_path, dirs_exist_ok=True)
    configure(tmp_path, **policy)
    assert cli(*GATE, "--statement", "statement.json").code == 0
    predicate = read("statement.json")["predicate"]
    assert (predicate["result"], predicate["warnedTests"]) == (result, warned)
    assert predicate["judged"]["offload"]["loss"]["extent"] == "full"
