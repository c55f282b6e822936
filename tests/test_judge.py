"""The judge, on evidence recorded from real runs: as it is, and with single facts changed."""

import math

import pytest

from acceptance.checks.catalog import CASE_CHECKS
from acceptance.checks.judge import judge_run
from acceptance.contracts import catalog
from acceptance.contracts.config import Policy
from acceptance.contracts.rank import Slope
from acceptance.storage import read_evidence
from benchmarks.faults.__main__ import caught
from benchmarks.faults.catalog import FAULTS
from benchmarks.healthy.catalog import STACKS


class Case:
    def __init__(self, folder, name=None):
        """Without a name, the deepest."""
        self.evidence = read_evidence(folder / "out")
        self.plan = next(plan for plan in reversed(self.evidence.run.cases) if name in (plan.name, None))
        self.evidence.run.cases = [self.plan]
        self.phases = self.evidence.cases[self.plan.name]

    def rank(self, number=0, phase="train"):
        return self.phases[phase].ranks[number]

    @property
    def status(self):
        return judge_run(self.evidence).status

    def check(self, name):
        verdict = judge_run(self.evidence)
        return next(check for check in (*verdict.checks, *verdict.cases[0].checks) if check.id == name)


def restated(case, **keys):
    """As if the case had stated this from the start."""
    for key, value in keys.items():
        setattr(case.plan.settings, key, value)
        if key in ("args", "lora"):
            getattr(case.plan, key).update(value)
    identity = case.evidence.run.identity_of(case.plan)
    for phase in case.phases.values():
        for document in (phase.launch, *phase.ranks.values()):
            document.identity = identity
    return case


@pytest.fixture
def healthy(recorded):
    return Case(recorded / "healthy/ddp", "llama-3")


@pytest.mark.parametrize("stack", STACKS)
def test_no_false_alarm(recorded, stack):
    verdict = judge_run(read_evidence(recorded / "healthy" / stack / "out"))
    assert {case.name: case.status for case in verdict.cases} == dict.fromkeys(STACKS[stack].cases, "passed")
    assert verdict.status == "passed"


@pytest.mark.parametrize(
    "name", [name for name, fault in FAULTS.items() if fault.check != "wheel.publishable"]
)
def test_each_fault_is_caught_by_the_check_that_names_its_cause(recorded, name):
    assert (recorded / "faults" / name).is_dir(), "It has not been recorded."
    assert FAULTS[name].check in caught(FAULTS[name], recorded / "faults" / name)[-1]


def test_every_check_is_tripped_by_a_real_fault(recorded):
    tripped = {check for run in recorded.glob("faults/*") for check in caught(FAULTS[run.name], run)[-1]}
    assert tripped >= {*catalog.RUN_CHECKS, *CASE_CHECKS}


def test_a_nan_names_its_rank_and_module_and_stops_all_ranks_before_the_update(recorded):
    case = Case(recorded / "faults/nan-on-rank-1")
    check = case.check("loss.finite")
    assert (check.ranks, math.isnan(check.observed)) == ([1], True)
    assert "layers.0.self_attn.q_proj (forward)" in check.message
    assert [(case.rank(n).state, case.rank(n).steps) for n in (0, 1)] == [("non-finite", [])] * 2
    (dump,) = case.rank(1).non_finite.inputs
    assert (dump.non_finite, len(dump.sample)) == (0, 64)


def test_a_nan_in_backward_names_its_module(recorded):
    assert "layers.1.mlp (backward)" in Case(recorded / "faults/nan-in-backward").check("grad.finite").message


def test_a_crash_names_its_signal(recorded):
    assert Case(recorded / "faults/illegal-instruction").check("job.exit").observed == "SIGILL"


def test_a_mean_of_means_is_told_its_name(recorded):
    assert "objective: batch-mean" in Case(recorded / "faults/mean-of-means").check("loss.replay").message


def test_external_tensors_are_judged_and_said_to_be_left_out_of_the_replay(recorded):
    case = Case(recorded / "healthy/offload", "offload")
    assert [case.rank(n).setup.external_tensors for n in (0, 1)] == [4, 0]
    assert "autograd tensors only" in case.check("grad.replay").message
    assert "fused_expert_lora.safetensors" in case.check("adapter.saved").message
    assert "4 of unrouted experts" in case.check("grad.coverage").message


@pytest.mark.parametrize(
    "field",
    [
        "saved",
        "base",
        "sync",
        "rows",
        "coverage",
        "replay",
        "slope",
        "causal_error",
        "randomness",
        "falls",
        "layers_recorded",
    ],
)
def test_an_absent_fact_never_passes(healthy, field):
    setattr(healthy.rank(1), field, None)
    assert healthy.status == "inconclusive"


@pytest.mark.parametrize("phase", ["train", "layers", "reload", "resume-1", "resume-2"])
def test_an_absent_launch_never_passes(healthy, phase):
    del healthy.phases[phase]
    assert healthy.status == "inconclusive"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("grad.replay", lambda case: setattr(case.rank(2).replay[1], "grad_error", math.nan)),
        ("grad.replay", lambda case: setattr(case.rank().replay[1].worst[0], "error", 0.5)),
        ("grad.replay", lambda case: setattr(case.rank().steps[0], "reported_norm", 0.5)),
        ("loss.replay", lambda case: setattr(case.rank().steps[2], "logged_loss", 0.0)),
        ("loss.finite", lambda case: case.rank(1).steps[3].model_losses.append(math.inf)),
        ("loss.finite", lambda case: setattr(case.plan, "policy", Policy(tolerances={"loss.finite": 2}))),
        (
            "model.layers",
            lambda case: setattr(case.rank(0, "layers").layers.parts[1].forward[0], "error", math.nan),
        ),
        (
            "grad.layers",
            lambda case: setattr(case.rank(0, "layers").layers.parts[2].backward[3], "error", 0.01),
        ),
        ("resume.continuity", lambda case: case.rank(1, "resume-1").resumed_state.next_sketch.reverse()),
        ("model.causal", lambda case: setattr(case.rank(), "causal_error", math.nan)),
        ("model.reference", lambda case: setattr(case.rank(2), "randomness", 0.02)),
        ("adapter.moved", lambda case: setattr(case.rank(1).coverage.updates[3], "error", math.nan)),
        ("steps.completed", lambda case: setattr(case.rank(1), "unstepped_batches", 1)),
        ("steps.completed", lambda case: setattr(case.rank(1).trainer, "reported_steps", 7)),
        ("setup.effective", lambda case: setattr(case.rank(1).setup, "dtype", "bf16")),
        ("setup.effective", lambda case: setattr(case.rank().steps[0], "rates", [1e-6, 1e-6])),
        ("setup.effective", lambda case: setattr(case.rank().steps[0], "clip", None)),
        ("ranks.in-sync", lambda case: setattr(case.rank(2).steps[1], "replicated_digest", "other")),
        ("resume.state", lambda case: case.rank(1, "resume-2").resumed_state.parts.pop("scheduler")),
        ("resume.continuity", lambda case: case.rank(0, "resume-2").steps.clear()),
        ("env.provenance", lambda case: case.rank().usage.origins.update(transformers="/checkout/x.py")),
    ],
)
def test_one_wrong_fact_fails_its_check(healthy, name, change):
    assert healthy.check(name).status == "passed"
    change(healthy)
    assert (healthy.check(name).status, healthy.status) == ("failed", "rejected")


@pytest.fixture
def started_twice(format_1):
    """Runs of that format always made a second start. Later ones do only if the resumed run differs."""
    case = Case(format_1 / "healthy/ddp", "llama-3")
    case.rank(0, "resume-2").final_distance = 0.4
    return case


def test_a_final_distance_rejects_only_beside_a_second_start(healthy, started_twice):
    healthy.rank(0, "resume-2").final_distance = 0.4
    assert (healthy.check("resume.continuity").status, healthy.status) == ("not-run", "inconclusive")
    assert (started_twice.check("resume.continuity").status, started_twice.status) == ("failed", "rejected")


def test_the_final_distance_is_not_enforced_between_runs_that_already_differed(started_twice):
    started_twice.rank(0, "interrupt").saved_state.next_gradient = "other"
    assert "differ by 0.4, not enforced" in started_twice.check("resume.continuity").message
    assert started_twice.status == "passed"


@pytest.mark.parametrize(
    ("errors", "status"),
    [
        ([0.50, 0.51, 0.50, 0.48], "failed"),
        ([0.9, -0.3, 0.1, 0.05], "not-run"),
        ([0.4, 0.16, 0.07, 0.03], "not-run"),
        ([0.001, 0.5, 0.5, 0.5], "passed"),
        ([], "not-run"),
    ],
)
def test_only_step_sizes_that_agree_can_reject(healthy, errors, status):
    healthy.rank().slope = [Slope(layer="layers.0", direction="gradient", errors=errors)]
    assert healthy.check("grad.slope").status == status
    healthy.plan.policy = Policy(require=["grad.slope"])
    assert healthy.status == {"passed": "passed", "failed": "rejected", "not-run": "inconclusive"}[status]


def test_a_full_disk_during_a_job_is_not_the_wheels_fault(recorded):
    case = Case(recorded / "faults/illegal-instruction")
    case.phases["train"].launch.trouble = "The disk filled up."
    assert case.status == "inconclusive"


@pytest.mark.parametrize(
    ("offer", "names"),
    [
        ("resume", ["resume.state", "resume.data", "resume.continuity"]),
        ("peft", ["adapter.reload", "adapter.merge"]),
        ("data", ["data.labels", "data.sharding", "data.coverage"]),
        ("model", ["base.loaded", "model.reference"]),
    ],
)
def test_checks_say_what_a_script_does_not_offer(recorded, offer, names):
    case = Case(recorded / "healthy/fsdp2", "fsdp2-gpt2")
    case.plan.settings.offers.remove(offer)
    restated(case)
    for check in map(case.check, names):
        assert check.status == "not-applicable"
        assert f"'{offer}' is not under 'offers'" in check.message


def test_layers_that_the_models_files_rule_out_are_named_with_the_reason(healthy):
    healthy.plan.model.no_reference = {"layers": "it needs a GPU"}
    parts = restated(healthy).rank(0, "layers").layers.parts
    for part, status in ((parts[1], "passed"), (parts[2], "not-applicable")):
        part.reason, part.forward, part.backward = "TypeError", [], []
        check = healthy.check("model.layers")
        assert (check.status, part.name in check.message, "it needs a GPU" in check.message) == (
            status,
            True,
            True,
        )


def test_kts_experts_are_covered(recorded):
    case = Case(recorded / "healthy/kt", "kt-full-2")
    assert "12 tensors of KT's experts" in case.check("grad.replay").message
    assert "fused_expert_lora.safetensors" in case.check("adapter.saved").message
    assert {case.check(name).status for name in ("grad.slope", "resume.state", "resume.continuity")} == {
        "passed"
    }


def test_noisy_runs_really_differ_and_pass(recorded):
    for name in STACKS["noisy"].cases:
        case = Case(recorded / "healthy/noisy", name)
        again = case.rank(0, "resume-1").steps[0]
        assert again.grad_digest != case.rank().steps[again.number - 1].grad_digest
        assert case.check("resume.continuity").status == "passed"
