"""A trainer's own config files, as cases."""

import json

import pytest
import yaml

from acceptance.errors import UsageError
from acceptance.planning.cases import plan_cases
from acceptance.planning.config_file import load_config
from acceptance.planning.row_forms import texts_of
from acceptance.recipes import expect

FACTORY = {
    "model_name_or_path": "Qwen/Qwen3-8B",
    "stage": "sft",
    "do_train": True,
    "template": "qwen3",
    "dataset": "notes",
    "output_dir": "saves/run",
    "resume_from_checkpoint": None,
    "report_to": "wandb",
    "save_only_model": True,
    "num_train_epochs": 30.0,
    "warmup_ratio": 0.1,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "learning_rate": 1e-4,
}
TRL = {"model_name_or_path": "Qwen/Qwen2.5-0.5B", "dataset_name": "org/set", "max_steps": 9000}
SWIFT = {"model": "Qwen/Qwen2.5-7B", "dataset": ["org/set#500"], "lora_rank": 4, "ENV": {"MODE": 1}}
NOTES = [{"ask": f"Note {at}?", "reply": f"It is {at}.", "input": "Not read"} for at in range(40)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content) if path.suffix == ".json" else yaml.safe_dump(content))


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "data/notes.json", NOTES)
    notes = {"file_name": "notes.json", "columns": {"prompt": "ask", "response": "reply"}}
    clips = {"file_name": "notes.json", "columns": {"videos": "clip"}}
    write(tmp_path / "data/dataset_info.json", {"notes": notes, "clips": clips, "far": {"hf_hub_url": "a/b"}})
    return tmp_path


def planned(folder, file, name="examples/run.yaml", config="acceptance.yml", **keys):
    write(folder / name, file)
    case = {"args-from": name, "model": "tiny:auto", "device": "cpu"} | keys
    write(folder / config, {"cases": {"a": case}})
    loaded = load_config(folder / config)
    return plan_cases(loaded.config.cases, loaded)["a"]


def test_the_run_is_cut_and_the_rest_of_the_file_stands(project):
    case = planned(project, FACTORY, args={"learning_rate": 0.01})
    assert (case.case.recipe, case.case.model) == ("llamafactory", "tiny:qwen3")
    assert case.case.args == {
        "stage": "sft",
        "do_train": True,
        "template": "qwen3",
        "dataset": "notes",
        "dataset_dir": "data",
        "max_samples": 9,
        "warmup_steps": 1,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "learning_rate": 0.01,
    }
    for words in ("num_train_epochs, output_dir", "learning_rate 0.0001 to 0.01", "Qwen3-8B to tiny:qwen3"):
        assert words in case.notes[0]


def test_smoke_is_one_step_with_a_learning_rate(project):
    args = planned(project, FACTORY, depth="smoke").args
    assert (args["max_steps"], args["gradient_accumulation_steps"], "warmup_steps" in args) == (1, 1, False)


def test_the_projects_own_dataset_is_mounted_and_its_rows_are_judged(project):
    case = planned(project, FACTORY)
    assert case.case.environment.mounts == ["data"]
    assert list(map(texts_of, case.rows)) == [[row["ask"], row["reply"]] for row in NOTES[:9]]
    assert expect(case.plan("", "")).supervision


def test_paths_are_found_from_a_config_in_another_folder(project):
    write(project / "examples/zero.json", {"zero_optimization": {"stage": 2}})
    file = FACTORY | {"deepspeed": "examples/zero.json"}
    keys = {"args-from": "../examples/run.yaml", "environment": {"requirements": ["deepspeed"]}}
    case = planned(project, file, config="ci/acceptance.yml", **keys)
    assert (case.case.environment.mounts, len(case.rows)) == (["../data:data"], 9)
    assert expect(case.settings).sharding == "zero2"


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"dataset": "far"}, "jobs have no network"),
        ({"dataset": "gone"}, "does not list the dataset 'gone'"),
        ({"gradient_accumulation_steps": 32}, "too little for its batch"),
        ({"streaming": True}, "'streaming'"),
    ],
)
def test_built_in_rows_stand_in_for_a_dataset_that_will_not_do(project, keys, why):
    case = planned(project, FACTORY | keys)
    assert ("dataset" in case.args, case.has_own_dataset, why in case.notes[0]) == (False, False, True)


@pytest.mark.parametrize("keys", [{"packing": True}, {"neat_packing": True}, {"stage": "pt"}])
def test_packing_gets_enough_text_for_three_steps(project, keys):
    case = planned(project, FACTORY | keys | {"cutoff_len": 512})
    assert sum(len(text) for row in case.rows for text in texts_of(row)) >= 9 * 512


def test_a_validation_split_gets_rows_of_its_own(project):
    case = planned(project, FACTORY | {"val_size": 0.25, "eval_strategy": "steps", "eval_steps": 500})
    assert (len(case.rows), case.args["eval_steps"]) == (12, 2)


def test_an_edit_to_the_file_changes_the_settings_unless_it_is_set_aside(project):
    before = planned(project, FACTORY).settings
    assert planned(project, FACTORY | {"output_dir": "elsewhere"}).settings == before
    assert planned(project, FACTORY | {"lora_rank": 4}).settings != before


@pytest.mark.parametrize(
    ("file", "keys", "why"),
    [
        (FACTORY | {"do_train": False}, {}, "trains nothing"),
        (FACTORY | {"ray_num_workers": 4}, {}, "'ray_num_workers'"),
        (FACTORY | {"flash_attn": "fa2"}, {}, "FlashAttention"),
        (FACTORY | {"quantization_bit": 4}, {}, "needs bitsandbytes"),
        (FACTORY | {"dataset": "clips"}, {}, "'videos'"),
        (FACTORY | {"template": "qwen3_vl"}, {"model": "tiny:qwen3"}, "is for images"),
        (FACTORY | {"stage": "ppo", "dataset": "far"}, {}, "stage ppo"),
        (FACTORY | {"per_device_train_batch_size": "many"}, {}, "not a count"),
        (TRL | {"use_vllm": True}, {}, "'use_vllm'"),
        (SWIFT | {"use_ray": True}, {}, "'use_ray'"),
        ({"distributed_type": "FSDP"}, {}, "no training config"),
    ],
    ids=range(11),
)
def test_what_cannot_be_judged_is_refused_by_name(project, file, keys, why):
    with pytest.raises(UsageError, match=f"examples/run.yaml is refused.*{why}"):
        planned(project, file, **keys)


def test_trls_command_and_what_it_trains_follow_from_the_file(project):
    adapter = {"use_peft": True, "lora_r": 4, "env": {"MODE": 1, "CUDA_VISIBLE_DEVICES": 3}}
    pairs = planned(project, TRL | adapter, "configs/dpo_small.yaml")
    assert (pairs.case.script[:2], pairs.has_pairs, pairs.case.lora) == (["trl", "dpo"], True, {"r": 4})
    assert (pairs.case.environment.env, "max_steps" in pairs.args) == ({"MODE": "1"}, False)
    whole = planned(project, TRL, script="trl sft").case
    assert (whole.trains, whole.supervise, whole.model) == ("all", "all", "tiny:qwen2")


def test_ms_swift_gets_the_first_rows_of_its_own_file(project):
    write(project / "rows.json", [{"query": row["ask"], "response": row["reply"]} for row in NOTES])
    case = planned(project, SWIFT | {"dataset": "rows.json#1000"})
    assert (case.case.script[:2], case.args["model_type"], case.case.lora) == (
        ["swift", "sft"],
        "qwen2",
        {"r": 4},
    )
    assert list(map(texts_of, case.rows)) == [[row["ask"], row["reply"]] for row in NOTES[:10]]


def test_a_glob_gives_a_case_for_each_file_and_plan_says_what_becomes_of_each(project, cli):
    write(project / "examples/lora/sft.yaml", FACTORY)
    write(project / "examples/extras/dft.yaml", FACTORY | {"use_dft_loss": True})
    write(project / "examples/chat.yaml", {"model_name_or_path": "a/b", "template": "qwen3"})
    write(project / "acceptance.yml", {"cases": {"lf": {"args-from": "examples/**/*.yaml"}}})
    result = cli("plan")
    assert [job["case"] for job in json.loads(result.text.splitlines()[0])["include"]] == [
        "lf-extras-dft",
        "lf-lora-sft",
    ]
    assert "lf-lora-sft: will judge the model, the loss, the gradient, the update, the data" in result.text
    assert (
        "lf-extras-dft: will judge the model, the update, the data, saving, resuming. Not the loss"
        in result.text
    )
    assert "examples/chat.yaml is refused, and gets no case. It has no 'do_train'" in result.text


@pytest.mark.parametrize(
    ("text", "says"), [("stage: [", "broken.yaml, line"), ("a: 1", "each of its files is refused")]
)
def test_a_glob_does_not_hide_a_broken_file_or_end_with_no_case(project, cli, text, says):
    (project / "broken.yaml").write_text(text)
    write(project / "acceptance.yml", {"cases": {"lf": {"args-from": "b*.yaml"}}})
    result = cli("plan")
    assert (result.code, says in result.text) == (2, True)


@pytest.mark.parametrize(
    "keys", [{"recipe": "script"}, {"script": "trl sft {args}"}, {"script": "trl sft --seed 1"}]
)
def test_a_command_is_completed(project, keys):
    case = planned(project, TRL, **keys).case
    assert ("{model}" in case.script, case.script.count("{args}"), "ranks" in case.offers) == (True, 1, True)


def test_a_credential_that_the_case_replaces_is_not_listed(project):
    case = planned(
        project, FACTORY | {"hf_hub_token": "first-secret"}, args={"hf_hub_token": "second-secret"}
    )
    assert ("hf_hub_token" in case.notes[0], "secret" in case.notes[0]) == (True, False)
