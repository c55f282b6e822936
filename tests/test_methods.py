"""Preference pairs, trained weights, ZeRO and commands: their plans, and recorded evidence of them."""

import json

import pytest

from acceptance.checks.judge import judge_run
from acceptance.errors import UsageError
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.planning.data_file import DataFiles, Form
from acceptance.recipes import expect
from benchmarks.stacks import cases
from benchmarks.stacks.cases import FACTORY, zero
from tests.test_judge import Case, restated
from tests.test_settings import control


def planned(folder, **keys):
    config = load_config(cases.write_config(folder, {}, {"a": keys}))
    return plan_case("a", config.config.cases["a"], config)


def turn(role, content):
    return {"role": role, "content": content}


ASKED, YES, NO = turn("user", "Is it?"), turn("assistant", "Yes."), turn("assistant", "No.")
PAIR = {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]}


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"prompt": "Is it?", "chosen": "Yes.", "rejected": "No.", "id": 7},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "Is it?", "messages": [ASKED, YES], "chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"instruction": "Is it?", "input": "", "chosen": "Yes.", "rejected": "No."},
        {
            "conversations": [{"from": "human", "value": "Is it?"}],
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        {"messages": [ASKED, YES], "rejected_response": "No."},
        {key: json.dumps(value) for key, value in PAIR.items()},
    ],
    ids=str,
)
def test_each_form_of_a_pair_gives_the_same_row(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert DataFiles().read(tmp_path / "rows.jsonl", Form()).rows == [PAIR]


def test_two_texts_are_split_where_they_part(tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        json.dumps({"chosen": "The sky is blue.", "rejected": "The sky is big."})
    )
    (row,) = DataFiles().read(tmp_path / "rows.jsonl", Form()).rows
    assert [row[key][0]["content"] for key in PAIR] == ["The sky is", " blue.", " big."]


_SCRIPT = cases.with_trl("dpo")
_OFFLOADED = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": [PAIR]}, "does not train on preferences"),
        (FACTORY | {"objective": "dpo", "data": [{"messages": [ASKED, YES]}]}, "holds no pairs"),
        (FACTORY | {"objective": "dpo", "data": [PAIR, {"messages": [ASKED, YES]}]}, "in the same file"),
        (FACTORY | {"objective": "dpo", "data": [PAIR | {"rejected": [YES]}]}, "are the same"),
        (FACTORY | {"objective": "dpo", "data": [PAIR | {"rejected": None}]}, "needs 'rejected'"),
        (FACTORY | {"objective": "dpo", "data": [PAIR | {"margin": 1}]}, "'margin' bears on training"),
        (
            FACTORY | {"objective": "dpo", "data": [PAIR | {"videos": ["a.png"]}]},
            "audio and video are not supported",
        ),
        (FACTORY | {"objective": "dpo", "holdout": True}, "the trainer's own evaluation"),
        (FACTORY | {"objective": "dpo", "args": {"stage": "rm"}}, "'objective' contradicts"),
        (FACTORY | {"args": {"stage": "ppo"}}, "no rows for stage ppo"),
        (FACTORY | {"trains": "adapter", "args": {"finetuning_type": "full"}}, "contradicts 'trains'"),
        (FACTORY | {"trains": ["mlp"]}, "takes no patterns"),
        ({"objective": "dpo"}, "a plain Trainer has no dpo loss"),
        ({"trains": "mlp"}, r"like \[mlp\]"),
        ({"trains": "all", "lora": {"r": 4}}, "'lora' is for an adapter"),
        ({"args": {"deepspeed": "absent.json"}}, "Cannot read the JSON file"),
        ({"args": {"deepspeed": {"zero_optimization": {"stage": 0}}}}, "only with ZeRO"),
        ({"args": {"deepspeed": _OFFLOADED}}, "NVMe"),
        ({"args": {"deepspeed": zero(1) | {"gradient_clipping": 1}, "max_grad_norm": 2}}, "config has 1"),
        ({"accelerate": {"distributed_type": "MEGATRON_LM"}}, "cannot observe MEGATRON_LM"),
        ({"recipe": "script", "script": ["-m"]}, "no module after -m"),
    ],
)
def test_what_cannot_be_judged_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        planned(tmp_path, **keys)


def test_a_stage_and_an_objective_say_the_same(tmp_path):
    one, other = (
        planned(tmp_path, **FACTORY, **keys)
        for keys in ({"objective": "orpo"}, {"args": {"stage": "dpo", "pref_loss": "orpo"}})
    )
    assert (one.args, one.rows) == (other.args, other.rows)
    assert (expect(one.settings).objective, list(one.rows[0])) == ("orpo", list(PAIR))


@pytest.mark.parametrize(
    "keys",
    [
        FACTORY | {"args": {"stage": "dpo", "ld_alpha": 0.5}},
        _SCRIPT | {"objective": "dpo", "args": {"ld_alpha": 0.5}},
    ],
)
def test_a_loss_that_is_not_recomputed_keeps_its_rows_checked(tmp_path, keys):
    expected = expect(planned(tmp_path, **keys).settings)
    assert ("ld_alpha" in expected.objective.reason, bool(expected.supervision)) == (True, True)


def test_a_deepspeed_file_is_part_of_the_settings_and_fixes_the_defaults(tmp_path):
    def with_limit(limit):
        (tmp_path / "ds.json").write_text(
            json.dumps(zero(3) | {"gradient_clipping": limit}), encoding="utf-8-sig"
        )
        return planned(tmp_path, args={"deepspeed": "ds.json"})

    one, other = with_limit(0.5), with_limit(1.0)
    assert one.settings != other.settings
    assert (expect(one.settings).clip, expect(one.settings).sharding, one.args["use_cpu"]) == (
        0.5,
        "zero3",
        False,
    )


def test_a_command_gets_the_files_that_it_names(tmp_path):
    def with_file(text):
        (tmp_path / "sft.yaml").write_text(text)
        return planned(tmp_path, recipe="script", script=["trl", "sft", "--config=sft.yaml", "out.json"])

    one, other = with_file("seed: 1"), with_file("seed: 2")
    assert one.command == ["trl", "sft", f"--config={tmp_path}/sft.yaml", "out.json"]
    assert one.settings != other.settings


def failures(case):
    return {one.id: one.message for one in judge_run(case.evidence).cases[0].checks if one.status == "failed"}


def test_a_script_that_trains_something_else_gets_one_true_message(recorded):
    full = restated(Case(recorded / "healthy/trl-methods-1", "full"), trains=None)
    ((check, message),) = failures(full).items()
    assert (check, "set 'trains: all'" in message) == ("setup.effective", True)
    lora = restated(Case(recorded / "healthy/trl-methods-1", "dpo"), trains="all")
    assert failures(lora) == {
        "setup.effective": "An adapter was trained, and the case plans to train the model's own weights."
    }


@pytest.mark.parametrize(
    ("stack", "name", "keys", "message"),
    [
        (
            "factory-weights-1",
            "freeze",
            {"args": {"freeze_trainable_layers": -1}},
            "was trained, planned frozen",
        ),
        ("factory-weights-1", "freeze", {"args": {"freeze_trainable_modules": "mlp"}}, "planned frozen"),
        (
            "factory-weights-1",
            "freeze",
            {"args": {"freeze_extra_modules": "lm_head"}},
            "lm_head.weight was frozen",
        ),
        ("trl-methods-1", "full", {"trains": ["*", "router"]}, "match 'router' was 0"),
        ("zero-2", "zero3", {"args": {"deepspeed": zero(2)}}, "the sharding was zero3, planned zero2"),
        ("adapters-1", "qlora", {"args": {"quantization_bit": 8}}, "in 4 bits, planned in 8 bits"),
        ("adapters-1", "dora", {"args": {"quantization_bit": 4}}, "was not quantised"),
        ("adapters-1", "ia3", {"lora": {"peft_type": "LOHA"}}, "of the kind IA3"),
    ],
)
def test_a_run_that_is_not_the_stated_one(recorded, stack, name, keys, message):
    case = restated(Case(recorded / "healthy" / stack, name), **keys)
    assert message in failures(case)["setup.effective"]


def test_a_loss_that_only_the_trainer_was_told_of_is_not_held_against_it(recorded):
    case = Case(recorded / "faults/beta-ignored")
    case.rank().trainer.arguments["sync_ref_model"] = True
    assert (failures(case), case.check("loss.replay").status) == ({}, "not-run")


def test_evidence_without_its_pairing_is_inconclusive(recorded):
    (case := control(recorded, "beta-ignored")).rank().rows.reading.unpaired = None
    assert case.status == "inconclusive"


def test_a_script_may_drop_the_odd_row_to_even_out_its_ranks_and_no_more(recorded):
    case = Case(recorded / "healthy/swift-2")
    assert "to even out the ranks: 1." in case.check("data.coverage").message
    for rank in (0, 1):
        batches = case.rank(rank).rows.batches
        batches[:] = [[row for row in batch if row != 0] for batch in batches]
    assert case.check("data.coverage").status == "failed"
