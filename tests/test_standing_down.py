"""Nothing that a wheel reports or does removes a check. Recorded evidence, with single facts changed."""

import math

import pytest

from acceptance.checks.applicability import wanted
from acceptance.checks.epochs import UNKNOWN
from acceptance.contracts.config import Policy
from acceptance.planning import families
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests import small_server
from tests.conftest import failed, read
from tests.test_judge import Case

ANALYSES = (
    *("saved", "base", "sync", "rows", "coverage", "replay", "slope", "causal_error", "randomness"),
    *("falls", "layers_recorded"),
)


@pytest.fixture
def healthy(recorded):
    return Case(recorded / "healthy/ddp", "llama-3")


def every_rank(case):
    return case.phases["train"].ranks.values()


def layers(case):
    return case.rank(0, "layers").layers


def decline_one_layer(case):
    part = layers(case).parts[1]
    part.reason, part.forward, part.backward = "TypeError: forward() got an unexpected argument", [], []


def lose_one_layers_results(case):
    layers(case).parts[1].forward = []


def drown_an_error_in_noise(case):
    deviation = layers(case).parts[1].forward[0]
    deviation.error, deviation.noise = 1.0, 0.5


def spoil_the_noise(case):
    deviation = layers(case).parts[1].backward[0]
    deviation.error, deviation.noise = 1.0, math.nan


def decline_the_reload(case):
    reloaded = case.rank(0, "reload")
    reloaded.reload, reloaded.reload_declined = None, "it does not fit, and cannot be streamed"


def spoil_every_slope(case):
    for slope in case.rank().slope:
        slope.errors = [math.nan] * 4


def spoil_all_slopes_but_one(case):
    for slope in case.rank().slope[1:]:
        slope.errors = [0.9, -0.3, 0.1, 0.05]


def find_one_frozen_tensor(case):
    for facts in every_rank(case):
        facts.base.compared = 1


def know_no_row(case):
    for facts in every_rank(case):
        facts.rows.batches = [[UNKNOWN] * len(batch) for batch in facts.rows.batches]


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (decline_one_layer, ["model.layers", "grad.layers"]),
        (lose_one_layers_results, ["model.layers", "grad.layers"]),
        (drown_an_error_in_noise, ["model.layers"]),
        (spoil_the_noise, ["grad.layers"]),
        (decline_the_reload, ["adapter.reload", "adapter.merge", "model.reference"]),
        (spoil_every_slope, ["grad.slope"]),
        (spoil_all_slopes_but_one, ["grad.slope"]),
        (find_one_frozen_tensor, ["base.loaded"]),
        (know_no_row, ["data.sharding", "data.coverage"]),
    ],
)
def test_a_failure_to_measure_shuts_the_gate_rejects_nothing_and_can_be_waived(healthy, change, names):
    assert healthy.status == "passed"
    change(healthy)
    assert [healthy.check(name).status for name in names] == ["not-run"] * len(names)
    assert healthy.status == "inconclusive"
    healthy.plan.policy = Policy(require=names)
    assert healthy.status == "inconclusive"
    healthy.plan.policy = Policy(waive=dict.fromkeys(names, "It cannot be measured here"))
    assert healthy.status == "passed"


@pytest.mark.parametrize("ranks", [[1], [0, 1, 2]], ids=["on-one-rank", "on-all"])
@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_that_raised(healthy, name, ranks):
    """tests/probe/test_failing_analyses.py makes each one raise, and finds these facts."""
    assert name in wanted(healthy.plan, "train")
    for rank in ranks:
        setattr(healthy.rank(rank), name, None)
        healthy.rank(rank).errors[name] = "RuntimeError: planted"
    assert healthy.status == "inconclusive"


@pytest.mark.parametrize(
    ("error", "advised"),
    [("RuntimeError: DefaultCPUAllocator: can't allocate memory", True), ("KeyError: 'logits'", False)],
)
def test_more_memory_is_advised_only_where_it_was_short(healthy, error, advised):
    healthy.rank().slope, healthy.rank().errors["slope"] = None, error
    assert ("more free memory" in healthy.check("grad.slope").message) == advised


def test_a_packing_strategy_that_only_the_trainer_names_removes_no_check(recorded):
    case = Case(recorded / "healthy/trl")
    for facts in every_rank(case):
        facts.trainer.arguments |= {"packing": True, "packing_strategy": "newfangled"}
    assert case.check("data.coverage").status == "passed"
    for facts in every_rank(case):
        facts.rows.batches = [[row for row in batch if row > 2] for batch in facts.rows.batches]
    assert (case.check("data.coverage").status, case.status) == ("not-run", "inconclusive")


def test_packed_rows_with_no_border_between_them_prove_nothing(recorded):
    case = Case(recorded / "faults/neatly-packed-rows-see-each-other")
    for facts in every_rank(case):
        facts.crossing = None
    assert case.check("model.causal").status == "not-run"


def test_a_check_of_a_part_says_how_many_of_how_many(healthy):
    shares = {"model.layers": "2 of 2 layers", "grad.replay": "6 of 6 steps", "grad.slope": "6 of 6 probes"}
    assert {name: share for name, share in shares.items() if share not in healthy.check(name).message} == {}


def test_a_wheel_that_has_lost_its_code_is_no_metapackage(tmp_path):
    small_server.server_wheel(tmp_path / "dependency")
    small_wheel(tmp_path / "dist", "hollow", {}, version="2.0", metadata="Requires-Dist: lib\n")
    write_config(tmp_path, {"find-links": ["dependency/dist"]}, {"a": small_server.case()})
    small_server.command(tmp_path, "run", "--wheel", "dist", "--offline", "--output", "out")
    assert failed(read(tmp_path / "out/verdict.json")) == {"candidate.exercised"}


def test_only_a_models_files_say_what_text_does_not_reach():
    assert families.unreached({"model_type": "olmo2"}) == []
    assert "encoder_attn" in families.unreached({"model_type": "bart"})
    assert families.unreached({"model_type": "bart", "is_encoder_decoder": True}) == []


@pytest.mark.parametrize(("method", "parts"), [("gptq", ["layers", "ends"]), ("fp8", [])])
def test_only_a_models_files_rule_out_the_layer_reference(method, parts):
    config = {"model_type": "llama", "quantization_config": {"quant_method": method}}
    assert list(families.no_reference(config)) == parts
