"""Cases whose model predicts something else than next tokens."""

import json

import pytest

from acceptance.errors import UsageError
from acceptance.planning import families
from acceptance.recipes import expect
from tests.test_data import planned
from tests.test_judge import Case

SEQUENCES = {"head": "sequence-classification"}
TOKENS = {"head": "token-classification"}


@pytest.mark.parametrize(
    ("keys", "head"),
    [
        ({}, "causal"),
        ({"lora": {"task_type": "SEQ_2_SEQ_LM"}}, "seq2seq"),
        ({"lora": {"task_type": "TOKEN_CLS"}}, "token-classification"),
        (SEQUENCES, "sequence-classification"),
    ],
)
def test_the_head_follows_from_the_case(tmp_path, keys, head):
    assert expect(planned(tmp_path, **keys).plan("a", "")).head == head


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"head": "other"}, "has no loss for 'other'"),
        ({"lora": {"task_type": "QUESTION_ANS"}}, "does not train for QUESTION_ANS"),
        (TOKENS | {"lora": {"task_type": "SEQ_CLS"}}, "contradicts 'head'"),
        ({"head": "seq2seq", "supervise": "all"}, "only a causal model"),
        ({"recipe": "script", "script": "-m x", "offers": ["labels"]}, "'labels' is for a classifier"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        planned(tmp_path, **keys)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"model_type": "llama"}, None),
        ({"model_type": "bert"}, "encoder"),
        ({"model_type": "bert", "is_decoder": True}, None),
        ({"model_type": "new", "architectures": ["NewForMaskedLM"]}, "encoder"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_a_models_shape_is_read_from_its_config(config, shape):
    assert families.shape_of(config) == shape


@pytest.mark.parametrize(("text", "may"), [("import mine", True), ("from mine import add_lora", False)])
def test_a_script_that_names_an_adapter_may_not_train_every_weight(tmp_path, text, may):
    (tmp_path / "train.py").write_text(text)
    case = planned(tmp_path, recipe="script", script=str(tmp_path / "train.py"), offers=["data"])
    assert expect(case.plan("a", "")).may_train_everything is may


def test_a_reward_script_keeps_its_pairs(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "chosen": "Hello", "rejected": "No"}))
    script = {"recipe": "script", "script": "-m x", "objective": "custom", "lora": {"task_type": "SEQ_CLS"}}
    assert "chosen" in planned(tmp_path, **script, data=str(tmp_path / "rows.jsonl")).rows[0]


def test_a_script_gets_classes_only_if_it_offers_to_take_them(tmp_path):
    script = {"recipe": "script", "script": "-m x"} | SEQUENCES
    assert "label" not in planned(tmp_path, **script).rows[0]
    rows = planned(tmp_path, **script, offers=["model", "data", "labels"]).rows
    assert {row["label"] for row in rows} == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", '{"text": "Good", "label": 1}\n{"sentence": "Bad", "label": 0}'),
        ("rows.csv", "\ufefftext,label\r\nGood,1\r\nBad,0\r\n"),
        ("rows.csv", "text,label\nGood,positive\nBad,negative\n"),
    ],
)
def test_classes_are_numbers_however_they_are_kept(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    rows = planned(tmp_path, **SEQUENCES, data=str(tmp_path / name)).rows
    assert rows == [{"text": "Good", "label": 1}, {"text": "Bad", "label": 0}]


@pytest.mark.parametrize(
    ("keys", "row", "message"),
    [
        (SEQUENCES, {"text": "Good"}, "needs 'text' and 'label'"),
        (SEQUENCES, {"text": "Good", "label": 0.5}, "0.5 is not a class"),
        (SEQUENCES, {"text": "Good", "label": -1}, "not between 0 and 999"),
        (TOKENS, {"tokens": ["a", "b"], "ner_tags": [0]}, "2 tokens and 1 labels"),
    ],
)
def test_a_row_without_its_classes_is_named(tmp_path, keys, row, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(UsageError, match=message):
        planned(tmp_path, **keys, data=str(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize(
    ("stack", "name"),
    [
        ("lightning", "trainer-2"),
        ("lightning", "fabric-2"),
        ("litgpt", "lora"),
        ("any-module", "hidden"),
        ("heads", "t5"),
        ("heads", "bert"),
        ("heads-by-script", "tokens"),
    ],
)
def test_each_kind_has_its_loss_gradient_update_and_files_judged(recorded, stack, name):
    case = Case(recorded / "healthy" / stack, name)
    checks = ("loss.replay", "grad.replay", "adapter.moved", "adapter.saved")
    assert {check: case.check(check).status for check in checks} == dict.fromkeys(checks, "passed")
    assert case.rank().coverage.updates


def test_an_embedding_models_loss_is_said_to_be_unjudged(recorded):
    case = Case(recorded / "healthy/sentence-transformers")
    assert (case.check("loss.replay").status, case.check("loss.judged").status) == (
        "not-applicable",
        "waived",
    )
