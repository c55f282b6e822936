"""same.release and same.case, on recorded evidence with single facts changed."""

import math
from copy import deepcopy

import pytest

from acceptance.checks.judge import case_facts, judge_run
from acceptance.checks.outcomes import outcome
from acceptance.contracts.comparing import Changed
from acceptance.contracts.performance import Budgets
from acceptance.planning import families
from acceptance.reporting import wording
from acceptance.reporting.github import annotations
from acceptance.reporting.html import as_html
from acceptance.reporting.junit import as_junit
from acceptance.reporting.summary import as_summary
from acceptance.storage import read_evidence


class Compared:
    """The last case of a run, with its references."""

    def __init__(self, folder, name=None):
        self.evidence = read_evidence(folder / "out")
        self.plan = next(plan for plan in reversed(self.evidence.run.cases) if name in (plan.name, None))

    def ours(self, phase="train"):
        return self.evidence.cases[self.plan.name][phase].ranks[0]

    def theirs(self, phase="train"):
        return self.release[phase].ranks[0]

    @property
    def release(self):
        return self.evidence.baseline.cases[self.plan.name]

    def with_a_repeat(self, phases=None):
        """One that is bit-equal, as on a CPU."""
        phases = phases or self.release
        phases["repeat"] = deepcopy(phases["train"])
        for document in (phases["repeat"].launch, *phases["repeat"].ranks.values()):
            document.phase = "repeat"
        return self

    @property
    def verdict(self):
        return next(case for case in judge_run(self.evidence).cases if case.name == self.plan.name)

    def check(self, name="same.release"):
        return next(check for check in self.verdict.checks if check.id == name)

    @property
    def parting(self):
        parting = self.verdict.comparisons[0].parting
        return parting and (parting.stage, parting.step)


@pytest.fixture
def kto(recorded):
    """A healthy wheel whose loss has no formula, bit-equal to its release."""
    return Compared(recorded / "faults/kto-labels-swapped/control").with_a_repeat()


@pytest.fixture
def grpo(recorded):
    return Compared(recorded / "faults/grpo-advantages-negated/control").with_a_repeat()


@pytest.fixture
def swapped(recorded):
    return Compared(recorded / "faults/kto-labels-swapped")


@pytest.fixture
def accumulated(recorded):
    case = Compared(recorded / "healthy/equivalent", "whole-accumulated")
    case.evidence.baseline = None
    return case.with_a_repeat(case.evidence.cases["whole"])


def scale(sketches, factor):
    for sketch in sketches:
        sketch[:] = [abs(factor) * sketch[0], *(factor * number for number in sketch[1:])]


def other_rows(facts, at):
    facts.trace.steps[at].rows.tokens += 1
    scale(facts.trace.steps[at].gradient, -1)


def round_differently(facts, at):
    scale(facts.trace.steps[at].gradient, 1 + 1e-6)
    facts.steps[at].grad_digest = "other"


def test_an_unchanged_release_satisfies_loss_judged_and_proves_a_part(kto):
    assert (kto.verdict.status, kto.check("loss.judged").status) == ("passed", "passed")
    assert "bit for bit, at all 6 step(s) and in the saved files" in kto.check().message
    loss = kto.verdict.judged.loss
    assert (loss.extent, "unchanged, not right" in loss.reason) == ("partial", True)


def test_files_that_are_rounded_differently_are_not_called_bit_equal(kto):
    scale(kto.ours().trace.saved.values(), 1 + 1e-4)
    assert (kto.check().status, "within rounding" in kto.check().message) == ("passed", True)


@pytest.mark.parametrize(
    ("change", "parting"),
    [
        (lambda facts: scale(facts.trace.start, 1.01), ("start", None)),
        (lambda facts: setattr(facts.trace.units[3], "name", "other"), ("start", None)),
        (lambda facts: other_rows(facts, 2), ("batches", 3)),
        (lambda facts: facts.trace.steps.pop(), ("batches", 6)),
        (lambda facts: facts.steps[1].backward_losses.append(0.01), ("loss", 2)),
        (lambda facts: scale(facts.trace.steps[3].gradient, 1.01), ("gradient", 4)),
        (lambda facts: setattr(facts.steps[0], "norm_before_clipping", 99), ("gradient", 1)),
        (lambda facts: scale(facts.trace.steps[4].update, 0.99), ("update", 5)),
        (lambda facts: scale(facts.trace.saved.values(), 1.01), ("saved", None)),
        (lambda facts: facts.trace.saved.popitem(), ("saved", None)),
    ],
)
def test_the_first_stage_that_differs_is_named(kto, change, parting):
    change(kto.ours())
    assert (kto.check().status, kto.parting) == ("failed", parting)


def test_one_small_tensor_is_enough_and_is_named(kto):
    trace = kto.ours().trace
    smallest = min(range(len(trace.units)), key=lambda at: trace.steps[1].gradient[at][0])
    scale([trace.steps[1].gradient[smallest]], 1.2)
    assert (kto.check().status, trace.units[smallest].name in kto.check().message) == ("failed", True)


@pytest.mark.parametrize(
    "change",
    [
        lambda facts: round_differently(facts, 0),
        lambda facts: setattr(facts.trace.steps[0].rows, "tokens", 0),
        lambda facts: facts.trace.saved.update(extra=[1.0] * 8),
        lambda facts: setattr(
            facts.steps[0], "backward_losses", [2 * x for x in facts.steps[0].backward_losses]
        ),
    ],
    ids=["rounding", "other padding", "another saved tensor", "divided after the backward pass"],
)
def test_what_leaves_training_as_it_is_passes(kto, change):
    change(kto.ours())
    assert kto.check().status == "passed"


@pytest.mark.parametrize(("factor", "parting"), [(1.002, None), (1.01, ("update", 3))])
def test_some_rounding_does_not_hide_an_update_of_another_size(kto, factor, parting):
    round_differently(kto.ours(), 0)
    scale(kto.ours().trace.steps[2].update, factor)
    assert kto.parting == parting


def with_a_small_tensor_and_wide_limits(kto, share):
    """Gives the first tensor that share of the average gradient on all sides, and no update."""
    for facts in (kto.ours(), kto.theirs(), kto.theirs("repeat")):
        for step in facts.trace.steps:
            average = math.hypot(*(sketch[0] for sketch in step.gradient[1:])) / math.sqrt(len(step.gradient))
            step.gradient[0] = [share * average, share * average, *[0.0] * 6]
            scale([step.update[0]], 0)
    kto.plan.policy.tolerances["same.release"] = 0.1


@pytest.mark.parametrize("sides", [["ours"], ["train", "repeat"]])
@pytest.mark.parametrize(("share", "parting"), [(0.04, ("gradient", 1)), (0.004, None)])
def test_a_small_tensor_that_never_gets_a_gradient_is_no_rounding(kto, sides, share, parting):
    with_a_small_tensor_and_wide_limits(kto, share)
    for facts in (kto.ours() if side == "ours" else kto.theirs(side) for side in sides):
        scale([step.gradient[0] for step in facts.trace.steps], 0)
    assert kto.parting == parting
    assert (", and never " in kto.check().message) == bool(parting)


def test_a_gradient_that_strays_to_an_idle_tensor_once_is_rounding(kto):
    with_a_small_tensor_and_wide_limits(kto, 0.04)
    scale([step.gradient[0] for step in kto.ours().trace.steps], 0)
    for phase in ("train", "repeat"):
        scale([step.gradient[0] for step in kto.theirs(phase).trace.steps[1:]], 0)
    assert kto.check().status == "passed"


def test_a_candidate_cannot_widen_its_limit_by_computing_in_16_bits(kto):
    scale(kto.ours().trace.steps[0].gradient, 1.03)
    kto.ours().setup.dtype = "bf16"
    assert kto.check().status == "failed"
    kto.theirs().setup.dtype = "bf16"
    assert kto.check().status == "passed"


def test_a_difference_counts_only_after_a_repeat_of_the_release(swapped):
    assert swapped.verdict.status == "rejected"
    del swapped.release["repeat"]
    assert (swapped.check().status, swapped.verdict.status) == ("not-run", "inconclusive")


def test_a_repeat_that_differs_widens_the_limit_by_as_much(kto):
    scale(kto.ours().trace.steps[0].gradient, 1.02)
    scale(kto.theirs("repeat").trace.steps[0].gradient, 0.99)
    assert (kto.check().status, "widened" in kto.check().message) == ("passed", True)
    scale(kto.ours().trace.steps[0].gradient, 1.2)
    assert kto.check().status == "failed"


@pytest.mark.parametrize(
    "unseed",
    [
        lambda facts: scale(facts.trace.start, -1),
        lambda facts: other_rows(facts, 0),
        lambda facts: scale(facts.trace.steps[0].gradient, 0.5),
    ],
    ids=["start", "order", "dropout"],
)
def test_a_case_that_does_not_seed_itself_is_told_so(kto, unseed):
    for facts in (kto.ours(), kto.theirs("repeat")):
        unseed(facts)
    assert (kto.check().status, "does not seed itself" in kto.check().message) == ("not-run", True)


def test_rollouts_that_part_after_some_rounding_end_the_comparison(grpo):
    other_rows(grpo.ours(), 3)
    assert (grpo.check().status, grpo.parting) == ("failed", ("batches", 4))
    round_differently(grpo.ours(), 1)
    assert "the first 3 of 4 steps, after which the rollouts part by chance" in grpo.check().message
    assert grpo.verdict.status == "passed"
    scale(grpo.ours().trace.steps[2].gradient, 1.5)
    assert grpo.parting == ("gradient", 3)


def test_rollouts_that_part_before_any_gradient_prove_nothing(grpo):
    assert not any(sketch[0] for sketch in grpo.theirs().trace.steps[0].gradient)
    for facts in (grpo.ours(), grpo.theirs("repeat")):
        other_rows(facts, 1)
    assert (grpo.check().status, "before any gradient" in grpo.check().message) == ("not-run", True)


@pytest.mark.parametrize(
    ("change", "parting"),
    [
        (lambda trace: setattr(trace.steps[2].rows, "count", 2), ("batches", 3)),
        (lambda trace: trace.saved.popitem(), ("saved", None)),
    ],
)
def test_chance_explains_neither_fewer_rollouts_nor_a_tensor_that_is_not_saved(grpo, change, parting):
    round_differently(grpo.ours(), 1)
    other_rows(grpo.ours(), 2)
    assert (grpo.check().status, "Compared" in (grpo.verdict.judged.saving.reason or "")) == ("passed", False)
    change(grpo.ours().trace)
    assert (grpo.check().status, grpo.parting) == ("failed", parting)


@pytest.mark.parametrize("first", [0, 1])
def test_in_16_bits_rollouts_may_part_until_a_gradient_has_been_compared(grpo, first):
    for at in range(first, 4):
        other_rows(grpo.ours(), at)
    assert (grpo.check().status, grpo.parting) == ("failed", ("batches", 2))
    grpo.theirs().setup.dtype = "bf16"
    assert (grpo.check().status, "use fp32" in grpo.check().message) == ("not-run", True)


def test_two_losses_that_are_close_by_chance_do_not_hide_the_noise(kto):
    scale(kto.ours().trace.steps[0].gradient, 1.05)
    scale(kto.theirs("repeat").trace.steps[0].gradient, 0.95)
    kto.ours().steps[0].backward_losses.append(0.005)
    assert kto.check().status == "passed"
    scale(kto.theirs("repeat").trace.steps[0].gradient, 0.6)
    kto.ours().steps[0].backward_losses.append(1.0)
    assert "does not seed itself" in kto.check().message


def test_a_release_that_the_run_did_not_look_for_is_no_excuse(kto):
    kto.evidence.baseline = None
    kto.plan.no_baseline = "The index has no earlier release."
    assert kto.check().status == "not-applicable"
    for named in ("last-release", "trl==1.17.1"):
        policy = kto.plan.policy.model_copy(update={"same_as": [named]})
        assert outcome("same.release", case_facts(kto.evidence, kto.plan, policy)).status == "not-run"


def test_dropout_under_another_split_is_not_blamed_on_the_wheel(accumulated):
    scale(accumulated.ours().trace.steps[0].gradient, 1.3)
    assert accumulated.check("same.case").status == "failed"
    accumulated.evidence.cases["whole"]["train"].ranks[0].setup.lora.dropouts = [0.1]
    result = accumulated.check("same.case")
    assert (result.status, "has dropout" in result.message) == ("not-run", True)


@pytest.mark.parametrize(
    ("config", "has_it"),
    [
        ({"attn_pdrop": 0.1}, True),
        ({"text_config": {"attention_dropout": 0.1}}, True),
        ({"attention_dropout": 0.0, "classifier_dropout": None, "drop_tokens": True}, False),
    ],
)
def test_a_models_files_tell_of_its_dropout(config, has_it):
    assert families.has_dropout(config) == has_it


def test_cases_that_save_other_keys_say_so(accumulated):
    accumulated.ours().trace.saved.popitem()
    assert "have other keys, and are not compared" in accumulated.check("same.case").message


def test_rows_that_are_not_sampled_never_part_by_chance(kto):
    round_differently(kto.ours(), 0)
    other_rows(kto.ours(), 3)
    assert kto.check().status == "failed"


def test_changed_accepts_one_release_shows_in_every_report_and_lapses(swapped):
    assert 'changed: {since: trl==1.20.0, reason: "WHY"}' in swapped.check().message
    swapped.plan.policy.changed = Changed(since="TRL==1.20", reason="Labels were the wrong way round")
    verdict = judge_run(swapped.evidence)
    assert (verdict.status, swapped.check().status, swapped.check("loss.judged").status) == (
        "passed",
        "waived",
        "waived",
    )
    for report in (
        as_html(verdict, []),
        as_junit(verdict),
        as_summary(verdict),
        "".join(annotations(verdict)),
    ):
        assert "Labels were the wrong way round" in report
    swapped.plan.policy.changed = Changed(since="trl==1.17.1", reason="An earlier change")
    assert swapped.check().status == "failed"
    assert "has lapsed" in " ".join(wording.remarks(judge_run(swapped.evidence)))


def test_a_release_that_crashes_does_not_block_its_fix(kto):
    kto.release["train"].launch.ranks[0].exit_code = 1
    assert kto.check().status == "not-applicable"
    assert "changed: {since: trl==1.20.0" in kto.check("loss.judged").message
    kto.plan.policy.changed = Changed(since="trl==1.20.0", reason="It trains again")
    assert kto.verdict.status == "passed"
    kto.release["train"].launch.ending = "cancelled"
    assert kto.verdict.status == "inconclusive"


def test_a_fault_of_the_release_excuses_only_the_stages_that_it_reaches(recorded):
    case = Compared(recorded / "faults/schedule-free-without-z")
    case.theirs().saved.missing.count = 1
    assert case.check().status == "failed"
    case.theirs().setup.lora.scalings = [1.0]
    case.theirs().setup.placement.adapted[0].scaling = 1.0
    assert (case.check().status, "fails setup.effective" in case.check().message) == ("not-applicable", True)


@pytest.mark.parametrize(
    "lose",
    [
        lambda case: setattr(case.evidence, "baseline", None),
        lambda case: setattr(case.theirs(), "trace", None),
        lambda case: setattr(case.ours(), "trace", None),
        lambda case: case.theirs().trace.steps.clear(),
        lambda case: case.ours().trace.steps[0].gradient.pop(),
        lambda case: setattr(case.theirs(), "identity", "other"),
    ],
)
def test_lost_facts_are_no_pass(kto, lose):
    lose(kto)
    assert (kto.check().status, kto.verdict.status) == ("not-run", "inconclusive")


def test_none_switches_it_off_and_leaves_the_loss_unjudged(swapped):
    swapped.plan.policy.same_as = []
    assert (swapped.check().status, swapped.check("loss.judged").status) == ("not-applicable", "not-run")


def test_where_formulas_cover_the_case_no_release_is_run(recorded):
    case = Compared(recorded / "healthy/equivalent-under-zero", "ddp")
    assert (case.evidence.baseline, "Formulas judge" in case.check().message) == (None, True)


def test_the_gate_does_not_take_one_release_for_another(kto):
    policy = kto.plan.policy.model_copy(update={"same_as": ["trl==1.17.1"]})
    assert outcome("same.release", case_facts(kto.evidence, kto.plan, policy)).status == "not-run"


@pytest.mark.parametrize(
    "policy", [{"tolerances": {"same.release": 0.5}}, {"budgets": Budgets(**{"max-gradient-drift": 0.5})}]
)
def test_a_config_can_widen_it(recorded, policy):
    case = Compared(recorded / "faults/8-bit-adam-without-momentum")
    case.plan.policy = case.plan.policy.model_copy(update=policy)
    assert case.parting != ("update", 2)


def test_the_report_plots_the_distance_by_step_and_layer(swapped):
    gradient, *_ = swapped.verdict.comparisons[0].distances
    assert (gradient.stage, gradient.step, list(gradient.by_layer)) == (
        "gradient",
        1,
        ["layers.0", "layers.1"],
    )
    assert list(gradient.by_layer.values()) == pytest.approx([2, 2], rel=0.2)
    page = as_html(judge_run(swapped.evidence), [swapped.evidence])
    assert ("Distance of the gradient from trl 1.20.0" in page, "Distance of the update" in page) == (
        True,
        True,
    )


def test_another_split_is_held_to_the_same_rows_and_gradient(accumulated):
    assert accumulated.check("same.case").status == "passed"
    accumulated.ours().steps[0].backward_losses.append(1.0)
    assert accumulated.check("same.case").status == "passed"
    other_rows(accumulated.ours(), 2)
    assert (accumulated.check("same.case").status, accumulated.parting) == ("failed", ("batches", 3))


def test_a_script_that_deals_out_other_rows_is_not_blamed(recorded):
    case = Compared(recorded / "healthy/equivalent", "fsdp2-ranks")
    case.with_a_repeat(case.evidence.cases["fsdp2"])
    other_rows(case.ours(), 0)
    assert (case.check("same.case").status, "seeded order" in case.check("same.case").message) == (
        "not-run",
        True,
    )


def test_without_the_other_case_it_does_not_run(accumulated):
    accumulated.evidence.run.cases = [accumulated.plan]
    assert accumulated.check("same.case").status == "not-run"


def test_two_cases_cannot_vouch_for_each_others_loss(recorded):
    case = Compared(recorded / "faults/transformers-4.45.2-against-one-batch/control")
    facts = case_facts(case.evidence, case.plan, case.plan.policy)
    assert [outcome(name, facts).status for name in ("same.case", "loss.judged")] == ["passed", "not-run"]


def test_a_failure_that_the_last_release_shares_points_at_the_case_or_a_dependency(kto):
    kto.ours().saved.missing.count = 1
    assert wording.cause(judge_run(kto.evidence)).opening.startswith("Start with adapter.saved")
    assert kto.check("adapter.saved").message.endswith("The last release (trl 1.20.0) passes this.")
    kto.theirs().saved.different.count = 1
    assert "fails this too, in another way" in kto.check("adapter.saved").message
    kto.theirs().saved = kto.ours().saved
    verdict = judge_run(kto.evidence)
    assert (verdict.status, "the case or a dependency" in wording.cause(verdict).opening) == (
        "rejected",
        True,
    )
    assert "the case or a dependency" in next(annotations(verdict))
