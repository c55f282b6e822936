"""Each analysis: what it finds in a healthy run, and how that changes with a fault."""

import pytest
import torch
import transformers
from peft import PeftModel
from transformers.models.llama import modeling_llama as llama

from acceptance.probe import reload
from tests.probe.rank import Case


def after(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs), *args))


def analysed(folder, *analyses, **keys):
    facts = Case(folder, args={"max_steps": 2}, **keys).launch(analyses=list(analyses))
    assert facts.errors == {}
    return facts


@pytest.mark.parametrize("model", ["llama", "qwen3-moe"])
def test_a_healthy_run(tmp_path, monkeypatch, model):
    case = Case(tmp_path, model, holdout=True, args={"max_steps": 3})
    facts = case.launch()
    assert (facts.errors, facts.sync) == ({}, None)
    assert not any(
        names.count for names in (facts.saved.missing, facts.saved.different, facts.base.different)
    )
    assert sorted(row for batch in facts.rows.batches for row in batch) == list(range(10))
    assert not any(getattr(one, "count", 0) for one in vars(facts.rows).values() if not isinstance(one, list))
    assert facts.coverage.unmoved.tensors.count == 0 == max(update.error for update in facts.coverage.updates)
    assert max(step.grad_error for step in facts.replay) < 1e-5
    assert facts.replay[0].losses["token-mean"] == pytest.approx(sum(facts.steps[0].backward_losses))
    assert max(min(map(abs, slope.errors)) for slope in facts.slope) < 0.02
    assert (facts.causal_error < 1e-5, facts.randomness) == (True, 0)
    assert (facts.falls.after < facts.falls.before, facts.holdout.rows) == (True, 7)
    assert case.launch("layers").layers.source == "formulas"
    monkeypatch.setattr(reload, "_ROOM", float(model == "llama"))
    found = case.launch("reload").reload
    assert (found.streamed, found.effect > 1e-3) == (model != "llama", True)
    assert max(found.reference_error, found.reload_error, found.merge_error) < 1e-4


def test_saved_finds_a_changed_tensor(tmp_path, monkeypatch):
    def change(_result, model, *_):
        next(p for p in model.parameters() if p.requires_grad).data.add_(1)

    after(monkeypatch, PeftModel, "save_pretrained", change)
    assert analysed(tmp_path, "saved").saved.different.count == 1


def test_base_finds_a_weight_that_was_not_loaded(tmp_path, monkeypatch):
    def change(model, *_):
        model.model.norm.weight.data[3] = 7
        return model

    after(monkeypatch, transformers.AutoModelForCausalLM, "from_pretrained", change)
    assert analysed(tmp_path, "base").base.different.first == ["base_model.model.model.norm.weight"]


def test_rows_finds_supervised_prompts(tmp_path, monkeypatch):
    def change(batch, *_):
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    after(monkeypatch, transformers.DataCollatorForSeq2Seq, "__call__", change)
    assert analysed(tmp_path, "rows").rows.supervised_prompts.count == 8


def test_coverage_finds_tensors_that_are_cut_off(tmp_path, monkeypatch):
    after(monkeypatch, llama.LlamaMLP, "forward", lambda output, *_: output.detach())
    idle = analysed(tmp_path, "coverage").coverage.no_gradient.tensors
    assert (idle.count, all(".mlp." in name for name in idle.first)) == (12, True)


def test_replay_finds_a_scaled_loss(tmp_path, monkeypatch):
    after(monkeypatch, transformers.Trainer, "compute_loss", lambda loss, *_: 1.5 * loss)
    facts = Case(tmp_path, args={"max_grad_norm": 0.0}).launch(analyses=["replay"])
    assert facts.replay[0].grad_error == pytest.approx(0.5, rel=1e-3)


def test_the_default_clipping_acts_and_leaves_the_size_of_a_scaled_loss_to_be_seen(tmp_path, monkeypatch):
    after(monkeypatch, transformers.Trainer, "compute_loss", lambda loss, *_: 1.5 * loss)
    facts = Case(tmp_path, args={"logging_steps": 100}).launch(analyses=["replay"])
    step = facts.steps[0]
    assert (step.reported_norm, step.grad_norm) == (None, pytest.approx(0.5, rel=1e-3))
    assert step.norm_before_clipping == pytest.approx(1.5 * facts.replay[0].grad_norm, rel=1e-3)


def test_slope_finds_a_wrong_backward_that_the_replay_shares(tmp_path, monkeypatch):
    after(monkeypatch, llama.LlamaMLP, "forward", lambda output, *_: 2 * output - output.detach())
    facts = analysed(tmp_path, "replay", "slope")
    assert facts.replay[0].grad_error < 1e-5
    assert min(map(abs, facts.slope[0].errors)) > 0.2


def test_logits_show_a_look_at_the_future_and_noise(tmp_path, monkeypatch):
    def change(output, *_):
        return output + output.flip(1) + 0.01 * torch.randn_like(output)

    after(monkeypatch, llama.LlamaMLP, "forward", change)
    facts = analysed(tmp_path, "causal_error", "randomness")
    assert min(facts.causal_error, facts.randomness) > 1e-3


def test_overfit_leaves_frozen_tensors_alone(tmp_path):
    case = Case(tmp_path, args={"max_steps": 2})
    facts = case.launch("overfit", analyses=["overfit", "coverage", "sync"], freeze=["q_proj"])
    assert (facts.overfit.frozen, facts.coverage.unmoved.tensors.count) == ({"q_proj": 4}, 4)
    assert list(facts.sync.layers) == ["layers.0", "layers.1"]


def test_a_model_that_neither_fits_nor_streams_is_declined(tmp_path, monkeypatch):
    case = Case(tmp_path, lora={"init_lora_weights": "pissa"}, args={"max_steps": 1})
    case.launch(analyses=["logits_kept"])
    monkeypatch.setattr(reload, "_ROOM", 0)
    assert case.launch("reload").reload_declined == "loading this adapter rewrites all of it"
