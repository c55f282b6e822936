"""The checks of speed, memory, drift and serving, on recorded evidence with single facts changed."""

import shutil

import pytest

from acceptance.contracts.performance import Budgets
from acceptance.errors import UsageError
from acceptance.planning.config_file import load_config
from acceptance.storage import find_runs
from benchmarks.stacks.cases import write_config
from tests.test_judge import Case

MIB = 2**20


@pytest.fixture
def sweep(recorded):
    case = Case(recorded / "healthy/budgets", "sweep")
    case.earlier = case.evidence.baseline.cases["sweep"]
    return case


def budget(case, **keys):
    case.plan.policy.budgets = Budgets.model_validate(
        {key.replace("_", "-"): value for key, value in keys.items()}
    )


def slow_down(facts, seconds):
    facts.perf.step_seconds = [step + seconds for step in facts.perf.step_seconds]
    facts.perf.median_step_seconds += seconds


def test_rows_have_exactly_the_swept_length(recorded):
    for stack, name in (
        ("budgets", "sweep"),
        ("budgets", "sweep-trl"),
        ("budgets", "sweep-fsdp2"),
        ("serving", "factory-sweep"),
    ):
        for length in (100, 512):
            perf = Case(recorded / "healthy" / stack, name).rank(0, f"perf-{length}").perf
            assert (perf.shortest_row, perf.longest_row, len(perf.step_seconds)) == (length, length, 10)
            assert perf.tokens_per_second == pytest.approx(4 * length / perf.median_step_seconds, rel=0.2)


def test_rows_of_another_length_prove_nothing(sweep):
    sweep.rank(1, "perf-512").perf.shortest_row = 511
    assert (sweep.check("perf.throughput").status, sweep.status) == ("not-run", "inconclusive")


def test_a_budget_holds_for_each_rank_and_length(sweep):
    sweep.rank(1, "perf-512").perf.tokens_per_second = 60
    budget(sweep, min_tokens_per_second=50, at={100: {"min-tokens-per-second": 70}})
    assert sweep.status == "passed"
    budget(sweep, min_tokens_per_second=50, at={512: {"min-tokens-per-second": 70}})
    check = sweep.check("perf.throughput")
    assert (check.status, check.ranks, check.observed, check.limit, check.baseline) == (
        "failed",
        [1],
        60,
        70,
        "passed",
    )
    budget(sweep, max_step_time=0.001)
    assert "The last release (peft 0.22.0) fails this too" in sweep.check("perf.throughput").message


def test_memory_budgets(sweep):
    budget(sweep, max_host_memory="100MiB")
    assert "too much host memory" in sweep.check("perf.memory").message
    budget(sweep, max_allocated_memory="1GiB")
    assert sweep.check("perf.memory").status == "not-run"
    for phase in ("perf-100", "perf-512"):
        for facts in sweep.phases[phase].ranks.values():
            facts.perf.peak_allocated, facts.perf.allocated_growth = 900 * MIB, 0
    assert sweep.check("perf.memory").status == "passed"
    sweep.rank(1, "perf-100").perf.allocated_growth = 3 * MIB
    assert "rank 1 leaks: its allocated memory" in sweep.check("perf.memory").message


def test_host_growth_is_a_leak_only_if_it_stays_without_the_kernel_caches(format_1):
    """The caches grow only on a CPU with AVX-512, which made that recording."""
    case = Case(format_1 / "healthy/budgets", "sweep-moe-bf16")
    assert case.rank(0, "perf-100").perf.host_growth > 5 * MIB
    assert case.check("perf.memory").status == "passed"
    case.rank(0, "perf-100-uncached").perf.host_growth = 3 * MIB
    assert case.check("perf.memory").observed == "3.0 MiB"
    case.phases["perf-100-uncached"].ranks.clear()
    assert case.status != "passed"
    del case.phases["perf-100-uncached"]
    assert "leaks: its host memory" in case.check("perf.memory").message


def test_a_slow_launch_counts_only_if_its_repeat_is_slow_too(sweep, recorded):
    for phase in sweep.earlier.values():
        for facts in (facts for facts in phase.ranks.values() if facts.perf):
            slow_down(facts, 1)
    assert sweep.status == "passed"  # Being faster is no drift.
    slow_down(sweep.rank(0, "perf-100"), 5)
    assert "seconds a step at length 100" in sweep.check("baseline.drift").message
    assert sweep.status == "rejected"
    again = sweep.phases["perf-100-again"] = Case(recorded / "healthy/budgets", "sweep").phases["perf-100"]
    for record in (again.launch, *again.ranks.values()):
        record.phase = "perf-100-again"
    assert sweep.status == "passed"


def test_more_memory_than_the_last_release_is_drift(sweep):
    sweep.rank(1, "perf-512").perf.peak_host = 700 * MIB
    check = sweep.check("baseline.drift")
    assert (check.status, "host memory at length 512" in check.message) == ("failed", True)


@pytest.fixture
def coarse(format_1):
    """A baseline whose evidence has losses and norms, and no sketches."""
    case = Case(format_1 / "healthy/budgets", "sweep")
    case.earlier = case.evidence.baseline.cases["sweep"]
    return case


def scale_the_norm(facts, at, factor):
    facts.trace.steps[at].gradient[0][0] *= factor


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda facts: scale_the_norm(facts, 3, 1.4), "gradient at step 4"),
        (lambda facts: facts.steps[5].backward_losses.append(2.0), "loss at step 6"),
    ],
)
def test_earlier_evidence_is_compared_by_its_losses_and_norms(coarse, change, named):
    change(coarse.rank())
    check = coarse.check("same.release")
    assert (check.status, named in check.message) == ("failed", True)


def test_other_batches_than_the_last_releases_are_no_pass(coarse):
    for step in coarse.rank().trace.steps:
        step.rows.tokens += 1
        step.gradient[0][0] *= 2
    assert coarse.check("same.release").status == "not-run"


def test_a_release_that_corrects_the_last_one_may_differ_from_it(coarse):
    scale_the_norm(coarse.earlier["train"].ranks[0], 0, 3)
    assert coarse.status == "rejected"
    coarse.earlier["train"].ranks[0].replay[0].grad_error = 2.0
    assert (coarse.status, "fails grad.replay" in coarse.check("same.release").message) == ("passed", True)


def test_a_broken_last_release_does_not_block_its_fix_but_missing_evidence_does(sweep):
    sweep.earlier["train"].launch.ranks[0].exit_code = 1
    assert (sweep.check("baseline.drift").status, sweep.status) == ("not-applicable", "passed")
    sweep.earlier["train"].launch.ending = "cancelled"
    assert sweep.status == "inconclusive"


@pytest.mark.parametrize("loss", ["another run", "a rank file", "all"])
def test_baseline_evidence_must_be_whole_and_of_this_run(sweep, loss):
    if loss == "another run":
        sweep.evidence.baseline.run.run_id = "another"
    elif loss == "a rank file":
        del sweep.earlier["perf-100"].ranks[1]
    else:
        sweep.evidence.baseline = None
    assert (sweep.check("baseline.drift").status, sweep.status) == ("not-run", "inconclusive")


def test_a_baseline_is_not_taken_for_a_run_of_its_own(recorded):
    assert find_runs(recorded / "healthy/budgets") == [recorded / "healthy/budgets/out"]


def test_report_compares_two_runs(cli, format_4_earlier, tmp_path):
    shutil.copytree(format_4_earlier / "faults/slower-than-the-last-release/out", tmp_path / "now")
    result = cli(
        "report",
        "--evidence",
        "now",
        "--against",
        format_4_earlier / "faults/adapter-starts-larger/out",
        "--html",
        "page",
    )
    for part in (
        "Case smoke was passed, and is passed",
        "parts from that of the earlier run in the gradient at step 1",
        "seconds a step at length 256",
        "peft 0.22.0 has other bytes",
    ):
        assert part in result.text
        assert part in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "<think>Lyon? No.</think>\n**paris**, 巴黎.\n" + "-" * 80}, None),
        ({"text": "<think>Paris?</think>Lyon."}, "lacks 'Paris'"),
        ({"text": "<think>It is Paris"}, "no final answer"),
        ({"text": "A comparison of Parisians."}, "lacks 'Paris'"),
        ({"text": "Paris \ufffd"}, "not decoded"),
        ({"text": "Paris.<|im_end|>"}, "special tokens"),
        ({"text": "Paris" + " is it" * 30}, "over and over"),
        ({"text": "Paris" + "!" * 60}, "over and over"),
        ({"finish_reason": "length"}, "did not finish"),
        ({"completion_tokens": 0}, "no decoded token"),
        ({"completion_tokens": None}, "no decoded token"),
        ({"problem": "it answered HTTP 500"}, "HTTP 500"),
    ],
)
def test_an_answer(recorded, change, message):
    case = Case(recorded / "healthy/serving", "chat")
    facts = case.rank(0, "serve")
    facts.answer = facts.answer.model_copy(update=change)
    check = case.check("serve.answer")
    assert (check.status, (message or "") in check.message) == ("failed" if message else "passed", True)


SERVE = {"recipe": "serve", "serve": {"command": "server {port}"}}
WITH_ADAPTER = {"recipe": "serve", "serve": {"command": "server {port} {adapter}", "adapter": "train"}}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"recipe": "serve"}, "go together"),
        (SERVE | {"serve": {"command": "server"}}, "must hold {port}"),
        (SERVE | {"serve": {"command": "server {port}", "question": "Why?"}}, "needs 'expect'"),
        (SERVE | {"args": {"bf16": True}}, "'args' is for training"),
        (SERVE | {"require": ["grad.replay"]}, "never gets it"),
        (WITH_ADAPTER | {"model": "tiny:gpt2"}, "trained for tiny:llama"),
        (WITH_ADAPTER | {"serve": WITH_ADAPTER["serve"] | {"adapter": "trian"}}, "Did you mean 'train'?"),
        ({"budgets": {"max-allocated-memory": "1GiB"}}, "Use max-host-memory"),
        ({"budgets": {"at": {512: {"max-step-time": 1}}}}, "names the length 512"),
        ({"baseline": {"releases": ["peft<1"]}}, "exact versions"),
        ({"recipe": "script", "script": [__file__], "perf": {"lengths": [128]}}, "'length' under 'offers'"),
    ],
)
def test_bad_settings(tmp_path, case, message):
    with pytest.raises(UsageError) as error:
        load_config(write_config(tmp_path, {}, {"train": {}, "a": case}))
    assert message in str(error.value)


def test_choosing_a_server_chooses_the_case_that_trains_its_adapter(tmp_path):
    config = load_config(write_config(tmp_path, {}, {"chat": WITH_ADAPTER, "other": {}, "train": {}}))
    assert list(config.with_needed(("chat",))) == ["chat", "train"]
