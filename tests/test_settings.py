"""What a case states, held against recorded evidence with single facts changed."""

import pytest

from acceptance.checks.judge import judge_run
from acceptance.contracts.rank import Adapted
from acceptance.probe.subject.roles import add_roles
from acceptance.reporting.html import as_html
from acceptance.reporting.summary import as_summary
from acceptance.storage import read_evidence
from benchmarks.faults.catalog import CONTROLLED
from tests.test_judge import Case, restated


def control(recorded, fault):
    return Case(recorded / "faults" / fault / "control")


@pytest.mark.parametrize("fault", CONTROLLED, ids=lambda fault: fault.name)
def test_the_same_settings_pass_without_the_fault(recorded, fault):
    assert judge_run(read_evidence(recorded / "faults" / fault.name / "control/out")).status == "passed"


def test_what_no_check_held_is_listed_in_the_verdict_and_the_reports(recorded):
    args = {"adam_beta1": 0.8, "report_to": "none", "logging_steps": 1, "label_smoothing_factor": 0.0}
    case = restated(control(recorded, "second-beta-ignored"), args=args, lora={"r": 8, "lora_bias": False})
    verdict = judge_run(case.evidence)
    # At smoke depth, the loss is not replayed.
    unchecked = ["args.label_smoothing_factor", "lora.lora_bias"]
    assert (verdict.status, verdict.cases[0].unchecked) == ("passed", unchecked)
    assert ", ".join(unchecked) in as_html(verdict, [case.evidence])
    assert "Unchecked in smoke" in as_summary(verdict)


@pytest.mark.parametrize(("rows", "status"), [(4, "passed"), (8, "failed")])
def test_a_step_may_be_short_only_if_the_case_has_too_few_rows(recorded, rows, status):
    case = restated(Case(recorded / "healthy/sampled-weights"), rows=rows)
    assert case.check("setup.effective").status == status


@pytest.mark.parametrize(
    ("shared", "tokens", "status"), [(4, 279, "passed"), (8, 279, "not-run"), (4, 512, "failed")]
)
def test_ranks_may_share_packed_sequences_only_to_fill_their_batches(recorded, shared, tokens, status):
    case = Case(recorded / "healthy/sweep-trl-0", "trl-1")
    for rank in (0, 1):
        case.rank(rank).rows.documents.rounds.shared = shared
        case.rank(rank).rows.documents.times = {5: tokens}
    assert case.check("data.sharding").status == status


def test_a_waived_check_holds_nothing(recorded):
    case = control(recorded, "second-beta-ignored")
    assert judge_run(case.evidence).cases[0].unchecked == []
    case.plan.policy.waive = {"adapter.moved": "For now"}
    assert "args.adam_beta2" in judge_run(case.evidence).cases[0].unchecked


@pytest.fixture
def slow_sgd(format_4_earlier):
    """A healthy run in which an A matrix got updates below its rounding. Its probe did not redo SGD's."""
    return Case(format_4_earlier / "healthy/sweep-llamafactory-0", "llamafactory-1")


def stand_still(case, *tensors):
    names = [f"base_model.model.model.layers.{tensor}.default.weight" for tensor in tensors]
    unmoved = case.rank().coverage.unmoved.tensors
    unmoved.count, unmoved.first = len(names), names
    return case


ONE_A = "1.self_attn.q_proj.lora_A"


def test_an_update_by_sgd_that_is_below_rounding_is_counted_and_passes(slow_sgd):
    result = stand_still(slow_sgd, ONE_A).check("adapter.moved")
    assert (result.status, result.message[:30]) == ("passed", "8 of 9 adapter tensors changed")


def test_most_a_matrices_must_be_seen_to_move(slow_sgd):
    stand_still(slow_sgd, ONE_A, "0.self_attn.q_proj.lora_A", "0.self_attn.v_proj.lora_A")
    result = slow_sgd.check("adapter.moved")
    assert (result.status, "Raise 'learning_rate'" in result.message) == ("not-run", True)


def test_rounding_does_not_excuse_a_b_matrix(slow_sgd):
    assert stand_still(slow_sgd, ONE_A, "1.self_attn.q_proj.lora_B").check("adapter.moved").status == "failed"


def test_rounding_does_not_excuse_a_matrix_without_a_gradient(slow_sgd):
    coverage = stand_still(slow_sgd, ONE_A).rank().coverage
    coverage.no_gradient = coverage.unmoved
    assert slow_sgd.check("adapter.moved").status == "failed"


def test_rounding_excuses_nothing_under_adam(recorded):
    case = Case(recorded / "healthy/sweep-llamafactory-0", "llamafactory-0")
    for step in case.rank().steps:
        step.grad_norm = 1e-3
    assert "never changed" in stand_still(case, ONE_A).check("adapter.moved").message


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_proj"]}, "the adapter was on model.layers.0.mlp.down_proj"),
        ({"target_modules": r".*_proj|lm_head"}, "absent from lm_head"),
        ({"layers_to_transform": 0}, "on model.layers.1"),
        (
            {"alpha_pattern": {r"0\.mlp\.up_proj": 4}},
            "scaling of model.layers.0.mlp.up_proj was 3.0, planned 0.5",
        ),
        ({"use_rslora": True}, "scaling"),
        ({"use_dora": True}, "DoRA"),
        ({"lora_dropout": 0.1}, "dropout"),
        ({"modules_to_save": ["norm"]}, "norm was not trained whole"),
        ({"init_lora_weights": "pissa"}, "start was as no change"),
        ({"target_parameters": ["experts.down_proj"]}, "absent from experts.down_proj"),
    ],
    ids=str,
)
def test_an_adapter_that_is_not_the_stated_one(recorded, lora, message):
    result = restated(control(recorded, "all-linear-takes-the-head"), lora=lora).check("setup.effective")
    assert (result.status, message in result.message) == ("failed", True)


def test_fused_experts_may_have_twice_the_rank_and_no_other_module(recorded):
    case = control(recorded, "all-linear-takes-the-head")
    doubled = {"rank": 16, "scaling": 3.0, "dropout": 0.0, "dora": False}
    layers = Adapted(modules=["model.layers.0.mlp.experts.gate_up_proj"], fused=True, **doubled)
    case.rank().setup.placement.adapted.append(layers)
    add_roles(case.rank().setup)
    assert case.status == "passed"
    layers.fused = False
    assert case.status == "rejected"


def test_a_rate_for_no_tensor_is_a_mistake(recorded):
    case = restated(control(recorded, "script-gets-another-rate"), rates={"lora_C": 1e-3})
    assert "'lora_C' was 0" in case.check("setup.effective").message


@pytest.mark.parametrize(
    ("rates", "status"),
    [
        ((1e-3,) * 6, "passed"),
        ((1e-5, 2e-5, 3e-5, 4e-5, 5e-5, 6e-5), "passed"),
        ((1e-8,) * 6, "failed"),
        ((1e-4, 1e-2) * 3, "failed"),
    ],
)
def test_a_loop_with_no_scheduler_is_held_to_its_stated_peak(recorded, rates, status):
    case = restated(control(recorded, "idle-adapter-drifts"), args={"learning_rate": 1e-3})
    case.rank().trainer.arguments = {}
    (case.rank().setup.groups[0]).peak = None
    for step, rate in zip(case.rank().steps, rates, strict=True):
        step.rates = [rate]
    assert case.check("setup.effective").status == status


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda facts: facts.evaluations.clear(), "no evaluation loss was reported"),
        (lambda facts: setattr(facts.evaluations[0], "sequences", 6), "6 of 7 held-out"),
        (lambda facts: setattr(facts.evaluations[-1], "reported", float("nan")), "is nan"),
    ],
)
def test_an_evaluation_that_is_missing_partial_or_wrong(recorded, change, message):
    change((case := control(recorded, "evaluates-with-dropout")).rank())
    assert (case.status, message in case.check("eval.replay").message) == ("rejected", True)


def test_a_row_may_be_dropped_only_if_it_is_too_long(recorded):
    case = control(recorded, "trl-1.8.0-nothing-supervised")
    assert "left out as too long: 6" in case.check("data.coverage").message
    case.rank().rows.reading.too_long.pop()
    assert case.check("data.coverage").status == "failed"


def test_a_row_that_is_unknown_is_no_fault(recorded):
    case = control(recorded, "idle-adapter-drifts")
    rows = case.rank().rows
    rows.batches = [[-1 if row < 3 else row for row in batch] for batch in rows.batches]
    assert (case.status, "not told from others: 6" in case.check("data.coverage").message) == ("passed", True)


def test_supervised_prompts_are_rejected_with_the_key_that_allows_them(recorded):
    case = restated(control(recorded, "packed-rows-run-on"), supervise=None)
    assert "set 'supervise: all'" in case.check("data.labels").message


def test_a_custom_objective_keeps_a_check_on_its_rows_only_if_it_asks(recorded):
    case = restated(control(recorded, "idle-adapter-drifts"), objective="custom")
    assert [case.check(name).status for name in ("data.labels", "loss.falls")] == ["not-applicable"] * 2
    case.plan.policy.require = ["data.labels"]
    assert case.check("data.labels").status == "passed"
