"""Trained weights, other adapters, preference pairs, and tiny models of any family."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from acceptance.planning import builtin_data, families
from acceptance.probe.preference import LOSSES, Preference
from acceptance.probe.subject import subject
from acceptance.probe.subject.libraries.transformers import _beside_the_tokens
from acceptance.probe.tasks.pairs import pair_losses
from tests.probe.harness import built
from tests.probe.rank import Case
from tests.probe.test_analyses import after


def healthy(facts):
    assert facts.errors == {}
    assert not (facts.saved.missing.count or facts.saved.different.count or facts.base.different.count)
    assert facts.coverage.unmoved.tensors.count == facts.coverage.no_gradient.tensors.count == 0
    assert max(step.grad_error for step in facts.replay) < 1e-4
    assert facts.falls.after < facts.falls.before
    return facts


@pytest.mark.parametrize("sampled", [False, True])
def test_all_weights_train_and_reload(tmp_path, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(subject, "SAMPLED_ABOVE", 30_000)
    case = Case(tmp_path, "gpt2", trains="all", args={"max_steps": 2, "max_grad_norm": 0.5})
    weights = healthy(case.launch()).setup.weights
    assert (weights.frozen, weights.untied, weights.unsampled > 0) == ([], False, sampled)
    assert case.launch("reload").reload.reload_error < 1e-4


def test_a_tensor_outside_the_sample_is_still_seen_to_stand_still(tmp_path, monkeypatch):
    monkeypatch.setattr(subject, "SAMPLED_ABOVE", 10_000)

    def cut_off(model, *_):
        model.lm_head.weight.register_hook(torch.zeros_like)
        return model

    after(monkeypatch, transformers.AutoModelForCausalLM, "from_pretrained", cut_off)
    coverage = Case(tmp_path, trains="all", args={"max_steps": 2}).launch(analyses=["coverage"]).coverage
    assert coverage.no_gradient.tensors.first == coverage.unmoved.tensors.first == ["lm_head.weight"]


@pytest.mark.parametrize("kind", ["IA3", "PROMPT_TUNING"])
def test_an_adapter_that_is_no_lora(tmp_path, kind):
    case = Case(tmp_path, lora={"peft_type": kind}, args={"max_steps": 2})
    assert healthy(case.launch()).setup.adapter_kind == kind
    assert case.launch("reload").reload.reload_error < 1e-4


def dpo(folder, beta, *words):
    script = [str(Path(__file__).with_name("dpo_loop.py")), *words]
    case = Case(folder, recipe="script", script=script, objective="dpo", args={"beta": beta})
    rows = builtin_data.as_pairs(builtin_data.training_rows(6))
    Path(case.job.data).write_text("\n".join(map(json.dumps, rows)))
    return case


@pytest.mark.parametrize(("ends", "doubled"), [(1, 0), (2, 12)])
def test_a_side_of_a_pair_may_be_ended_once_more_after_its_template(tmp_path, ends, doubled):
    facts = dpo(tmp_path, 0.3, "<|im_end|>" * ends).launch(analyses=["rows"])
    assert facts.rows.reading.found["doubled"].count == doubled


@pytest.mark.parametrize("beta", [0.3, 0.1])
def test_dpo_is_recomputed_with_the_cases_beta(tmp_path, beta):
    facts = dpo(tmp_path, beta).launch(analyses=["rows", "replay"])
    assert (facts.errors, facts.rows.batches, facts.rows.reading.unpaired.count) == (
        {},
        [[0, 1], [2, 3], [4, 5]],
        0,
    )
    assert facts.replay[0].losses["dpo"] == pytest.approx(math.log(2))
    trained = pytest.approx(facts.steps[-1].backward_losses[0], rel=1e-4)
    assert (facts.replay[-1].losses["dpo"] == trained) == (facts.replay[0].grad_error < 1e-4) == (beta == 0.3)


@pytest.mark.parametrize("loss", [*LOSSES, "orpo", "simpo", "reward"])
def test_each_preference_loss_favours_the_chosen_answer(loss):
    better, worse = torch.tensor([-1.0]), torch.tensor([-2.0])
    assert pair_losses(Preference(loss), better, worse) < pair_losses(Preference(loss), worse, better)


def test_shortened_labels_stand_at_their_places():
    ids = torch.arange(6)[None]
    assert _beside_the_tokens(torch.tensor([[-100, 4, 5]]), ids, 3).tolist() == [[-100] * 4 + [4, 5]]
    kept = torch.tensor([False, True, False, True, False, True])
    assert _beside_the_tokens(torch.tensor([[-100, 2, 4]]), ids, kept).tolist() == [
        [-100, -100, 2, -100, 4, -100]
    ]


@pytest.mark.parametrize(
    ("kind", "kept"),
    [
        ("mixtral", lambda config: config["num_local_experts"] > config["num_experts_per_tok"] > 1),
        ("deepseek_v3", lambda config: config["kv_lora_rank"] and config["first_k_dense_replace"] == 1),
        ("gemma2", lambda config: config["final_logit_softcapping"] and config["sliding_window"] < 40),
        ("qwen3_next", lambda config: set(config["layer_types"]) == {"linear_attention", "full_attention"}),
    ],
)
def test_a_tiny_model_keeps_what_marks_its_family(tmp_path, kind, kept):
    assert built(kind, tmp_path) == {}
    assert kept(json.loads((tmp_path / "config.json").read_text()))
    assert (tmp_path / "model.safetensors").stat().st_size < 2**22


@pytest.mark.parametrize("kind", ["llama4_text", "phimoe", "hunyuan_v1_moe", "hrm_text", "inkling2_text"])
def test_the_recipes_defaults_suit_an_unusual_family(tmp_path, kind):
    (folder := tmp_path / kind).mkdir()
    built(kind, folder)
    unreached = families.unreached(json.loads((folder / "config.json").read_text()))
    facts = Case(tmp_path, args={"max_steps": 2}).launch(model=str(folder), unreached=unreached)
    assert healthy(facts).base.compared


def test_a_weight_that_was_not_loaded_is_found_under_another_name(tmp_path, monkeypatch):
    def change(model, *_):
        model.get_input_embeddings().weight.data[3] = 7
        return model

    (folder := tmp_path / "renamed").mkdir()
    built("inkling2_text", folder)
    after(monkeypatch, transformers.AutoModelForCausalLM, "from_pretrained", change)
    facts = Case(tmp_path, args={"max_steps": 1}).launch(model=str(folder), analyses=["base"])
    assert facts.base.different.first == ["base_model.model.model.embed_tokens.weight"]


def test_a_misspelt_family_is_named(tmp_path):
    assert "mixtral" in built("mixtrall", tmp_path)["nearest"]


@pytest.mark.parametrize(("kind", "idle"), [("big_bird", "pooler"), ("longcat_flash", "router.classifier")])
def test_the_config_alone_names_each_module_that_text_does_not_reach(tmp_path, kind, idle):
    (folder := tmp_path / kind).mkdir()
    built(kind, folder)
    unreached = families.unreached(json.loads((folder / "config.json").read_text()))
    for name, patterns in (("stated", unreached), ("unstated", [])):
        (tmp_path / name).mkdir()
        case = Case(tmp_path / name, args={"max_steps": 2})
        facts = case.launch(model=str(folder), unreached=patterns, analyses=["coverage"])
        assert any(idle in name for name in facts.coverage.no_gradient.tensors.first) == (not patterns)
