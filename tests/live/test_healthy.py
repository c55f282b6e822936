"""A real wheel, real ranks, every recipe that shares the small torch stack."""

import json
import shutil
from pathlib import Path

import pytest

from acceptance.checks.catalog import CASE_CHECKS, within_depth
from acceptance.planning.builtin_data import training_rows
from acceptance.planning.data_file import as_json_lines
from acceptance.planning.tiny import build_tiny_model
from acceptance.storage import sha256_of
from benchmarks.stacks import cases
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import PEFT, TRAINER_STACK, TRL, offload_trainer, released
from tests.conftest import checks_of, read, unpassed
from tests.index_server import serving

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("healthy")]

HERE = Path(__file__).parent
PASSWORD, TOKEN = "s3cret-pass", "hf_not-for-jobs"
STANDARD = {"depth": "standard"}
OWN_LOOP = {"recipe": "script", "script": [HERE / "own_loop.py", "{model}", "{data}", "{output}"]}


def holdout_on(ranks):
    arguments = {"per_device_train_batch_size": 6 // ranks}
    return {"depth": "smoke", "ranks": ranks, "holdout": True, "args": arguments}


CASES = {
    "full": {
        "ranks": 2,
        "overfit": {"freeze": ["q_proj"], "steps": 25},
        "exercises": ["peft.tuners.lora.layer"],
    },
    "holdout-1": holdout_on(1) | {"perf": {"lengths": [64]}},
    "holdout-2": holdout_on(2) | {"accelerate": {"distributed_type": "MULTI_CPU"}, "same-as": "holdout-1"},
    "fsdp2": cases.FSDP2 | STANDARD | {"model": "tiny:gpt2", "args": {"max_grad_norm": 0.5}},
    "own-data": STANDARD | {"model": "tiny:qwen3-moe", "data": "rows.jsonl", "args": {"bf16": True}},
    "sequence-parallel": OWN_LOOP
    | STANDARD
    | {"ranks": 2, "sequence-parallel": 2, "offers": ["model", "data"], "same-as": "none"},
}
MORE_CASES = {
    "holdout-3": holdout_on(3),
    "trl": cases.SFT_TRAINER | STANDARD | {"model": "tiny:qwen3"},
    "offload": cases.OFFLOAD | STANDARD | {"model": "tiny:qwen2"},
}

OF_OTHER_KINDS = {"data.rollouts", "data.images", "model.images"}
ONE_RANK = ["ranks.in-sync", "data.sharding"]
UNCOMPARED = ["same.release", "same.case"]
RULED_OUT = {
    "full": ["eval.replay", *UNCOMPARED],
    "holdout-1": ["perf.throughput", *UNCOMPARED],
    "holdout-2": ["same.release"],
    "holdout-3": UNCOMPARED,
    "own-data": ["eval.replay", *ONE_RANK, *UNCOMPARED],
    "fsdp2": ["eval.replay", *UNCOMPARED],
    "trl": ["eval.replay", *ONE_RANK, *UNCOMPARED],
    "offload": ["eval.replay", *UNCOMPARED],  # Its trainer has no release.
    "sequence-parallel": ["eval.replay", "model.layers", "grad.layers", *UNCOMPARED],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    rows = [
        {"instruction": f"Straße {n % 9}: wohin?", "output": "Nach 東京. " * (n % 9 + 1)} for n in range(11)
    ]
    (folder / "rows.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    (folder / "dist").mkdir()
    shutil.copy(released(PEFT), folder / "dist")
    (folder / "peft.py").write_text("raise ImportError('the checkout shadowed the wheel')")
    with serving(password=PASSWORD) as address:
        index = f"http://me:{PASSWORD}@{address}/simple"
        environment = {"requirements": TRAINER_STACK, "indexes": [index], "pass-env": ["SHOWN_TOKEN"]}
        cases.write_config(folder, environment, CASES)
        variables = {
            "HF_TOKEN": TOKEN,
            "SHOWN_TOKEN": PASSWORD,
            "PET_NNODES": "2",
            "ACCELERATE_USE_FSDP": "true",
        }
        cases.run(folder, ["--wheel", "dist", "--keep-checkpoints"], variables)
    return folder


def checks(run, case):
    return checks_of(read(run / "out/verdict.json"), list(CASES).index(case))


def assert_passed_check_by_check(folder, among, case):
    verdict, number = read(folder / "out/verdict.json"), list(among).index(case)
    assert verdict["cases"][number]["status"] == "passed", (folder / "run.log").read_text()
    assert unpassed(verdict, number) == dict.fromkeys(RULED_OUT[case], "not-applicable")
    due = {name for name in CASE_CHECKS if within_depth(name, among[case].get("depth", "full"))}
    assert checks_of(verdict, number).keys() >= due - OF_OTHER_KINDS


@pytest.mark.parametrize("case", CASES)
def test_the_case_passes_check_by_check(run, case):
    assert_passed_check_by_check(run, CASES, case)


@pytest.mark.slow
def test_more_cases_pass_check_by_check(tmp_path):
    offload_trainer(tmp_path / "dist")
    shutil.copy(released(PEFT), tmp_path / "dist")
    cases.write_config(tmp_path, {"requirements": [*TRAINER_STACK, TRL]}, MORE_CASES)
    cases.run(tmp_path, ["--wheel", "dist"])
    for case in MORE_CASES:
        assert_passed_check_by_check(tmp_path, MORE_CASES, case)


def test_the_gate_passes_the_run(run):
    result = cases.command(run, "gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert result.returncode == 0, result.stdout


def test_overfitting_leaves_out_what_is_frozen(run):
    assert read(run / "out/cases/full/overfit/rank-0.json")["overfit"]["frozen"] == {"q_proj": 4}


def test_the_holdout_loss_does_not_depend_on_the_number_of_ranks(run):
    one, two = (read(run / f"out/cases/holdout-{n}/train/rank-0.json")["holdout"] for n in (1, 2))
    assert [facts["forward_passes"] for facts in (one, two)] == [7, 4]
    for key in ("before", "after", "tokens"):
        assert two[key] == pytest.approx(one[key], rel=1e-5)
    assert one["after"] < one["before"]


def test_a_timed_launch_has_rows_of_the_asked_length_and_steady_memory(run):
    perf = read(run / "out/cases/holdout-1/perf-64/rank-0.json")["perf"]
    assert (perf["shortest_row"], perf["longest_row"], len(perf["step_seconds"])) == (64, 64, 10)
    assert checks(run, "holdout-1")["perf.memory"]["status"] == "passed"


def test_jobs_see_no_token_and_the_evidence_no_password(run):
    log = (run / "out/cases/sequence-parallel/train/rank-0.log").read_text()
    assert "SHOWN_TOKEN=***" in log
    assert "HF_TOKEN" not in log
    assert f"cwd={run}" not in log
    for path in (run / "run.log", *(run / "out").rglob("*")):
        assert not path.is_file() or PASSWORD.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_the_adapter_is_bit_identical_with_and_without_the_probe(run, tmp_path):
    plan = read(run / "out/run.json")["cases"][0]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    build_tiny_model("llama", tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(as_json_lines(training_rows(19, chat=True)))
    BareStack(tmp_path / "bare").run(HERE / "unobserved.py", tmp_path, ranks=2)
    observed = run / "out/cases/full/checkpoints/train/adapter_model.safetensors"
    assert sha256_of(tmp_path / "saved/adapter_model.safetensors") == sha256_of(observed)
