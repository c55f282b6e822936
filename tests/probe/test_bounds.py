"""What keeps the probe small must not change what it measures."""

import pytest
import torch
from peft import PeftModel
from torch.utils._python_dispatch import TorchDispatchMode

from acceptance.probe.analyses import replay
from acceptance.probe.analyses import replayer as replayer_module
from acceptance.probe.analyses.coverage import measure_coverage
from acceptance.probe.analyses.slope import measure_slopes
from acceptance.probe.observers import history
from acceptance.probe.reference.streaming import Streamed
from acceptance.probe.reference.weights import Files
from acceptance.probe.replaying import head
from acceptance.probe.subject.architecture import Reference
from acceptance.probe.tensors import relative_error, tensors_in
from tests.probe.harness import family, load, tiny, train

WORDS = 4099


class Logits(TorchDispatchMode):
    """The size of the largest tensor that has a score for each word."""

    largest = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [t.numel() for t in tensors_in(result) if t.shape[-1:] == (WORDS,) and t.shape[0] != 64]
        self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("gemma2", {"final_logit_softcapping": 1.0}), ("cohere", {"logit_scale": 0.5})],
)
def test_logits_are_made_in_pieces_and_replay_the_same_step(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr(head, "MOST_LOGITS", 16 * WORDS)
    folder = family(kind, tmp_path / "model", vocab_size=WORDS, **settings)
    replayer = train(
        load(folder, target_modules=["q_proj", "down_proj"]), folder, tmp_path, steps=2, shape=(2, 50)
    )
    with Logits() as logits:
        steps = replay.replay_steps(replayer)
    assert 0 < logits.largest <= 17 * WORDS  # A piece is one row above the size.
    assert [step.grad_error < 1e-5 for step in steps] == [True, True]


def test_a_large_adapter_keeps_fewer_steps(tmp_path, monkeypatch):
    folder = tiny("llama", tmp_path / "model")
    model = load(folder)
    size = sum(p.numel() * 4 for p in model.parameters() if p.requires_grad)
    monkeypatch.setattr(history, "_KEPT_BYTES", 4 * size)
    replayer = train(model, folder, tmp_path, steps=7)
    assert [snapshot.facts.number for snapshot in replayer.snapshots] == [1, 2, 7]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.name.isdigit()) == 7 * size
    assert max(step.grad_error for step in replay.replay_steps(replayer)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("gemma2", {"use_dora": True}),
        ("deepseek_v3", {}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "gate.weight"]}),
    ],
)
def test_a_model_that_is_read_layer_by_layer_reloads_and_merges(tmp_path, kind, lora):
    folder = family(kind, tmp_path / "model")
    trained, ids = load(folder, init_lora_weights=False, **lora).eval(), torch.arange(24).view(2, 12)
    trained.save_pretrained(tmp_path / "adapter")
    streamed = Streamed(
        Files(folder), torch.float32, lora.get("modules_to_save", ()), lambda: None, reference=Reference()
    )
    with torch.no_grad():
        with trained.disable_adapter():
            assert relative_error(streamed.model(ids).logits, trained(ids).logits) < 1e-4
        reloaded = PeftModel.from_pretrained(streamed.model, tmp_path / "adapter").eval()
        assert relative_error(reloaded(ids).logits, trained(ids).logits) < 1e-4
        streamed.merge()
        assert relative_error(reloaded(ids).logits, trained(ids).logits) < 1e-4
    held = [p for name, p in reloaded.named_parameters() if ".layers." in name and "lora" not in name]
    assert max(p.untyped_storage().nbytes() for p in held) <= 64 * 4


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen", "trained"])
def test_pieces_give_torchs_loss_and_gradient(tmp_path, monkeypatch, smoothing, lora):
    folder = family("llama", tmp_path / "model", vocab_size=WORDS)
    replayer, found = train(load(folder, **lora), folder, tmp_path, label_smoothing=smoothing), []
    for most in (2**30, 16 * WORDS):
        monkeypatch.setattr(head, "MOST_LOGITS", most)
        vars(replayer).pop("head", None)
        replayer.subject.clear_gradients()
        loss, _ = replayer.summed(replayer.snapshots[0].batches[0], (0.3, 0.0))
        found.append((loss, torch.cat([g.flatten() for _, g in replayer.subject.gradients()])))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-7)
    assert relative_error(found[1][1], found[0][1]) < 1e-5


@pytest.mark.parametrize("factor", [1.0, 1.5], ids=["healthy", "wrong-backward"])
def test_a_costly_model_is_replayed_at_a_sample_of_steps(tmp_path, monkeypatch, factor):
    def spoil(_module, _args, output):
        return output * factor - output.detach() * (factor - 1)

    monkeypatch.setattr(replayer_module, "MOST_WORK", 0)
    model = load(folder := tiny("llama", tmp_path / "model"))
    model.base_model.model.model.norm.register_forward_hook(spoil)
    replayer = train(model, folder, tmp_path, steps=5)
    assert [step.step for step in replay.replay_steps(replayer)] == [1, 5]
    errors = [min(map(abs, slope.errors)) for slope in measure_slopes(replayer)]
    assert [error > 0.1 for error in errors] == [factor != 1] * 2


def _count_logits(model):
    made = []
    head_layer = model.get_output_embeddings()
    forward = head_layer.forward
    head_layer.forward = lambda hidden: made.append(hidden.shape[:-1].numel()) or forward(hidden)
    return made


@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen", "trained"])
def test_a_frozen_heads_losses_are_made_once_for_the_same_input(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(head, "MOST_LOGITS", 16 * WORDS)
    model = load(folder := family("llama", tmp_path / "model", vocab_size=WORDS), **lora)
    replayer = train(model, folder, tmp_path)
    made = _count_logits(model)

    def loss_at(values):
        replayer.restore(values)
        made.clear()
        return replayer.summed(replayer.first_batch).loss, bool(made)

    first, other, again = map(loss_at, (replayer.initial, replayer.final, replayer.initial))
    assert (first[1], other[1], again[1]) == (True, True, bool(lora))
    assert first[0] == again[0] != other[0]


@pytest.mark.parametrize("is_cut_off", [False, True], ids=["unrouted", "routed, with no gradient"])
def test_idle_experts_are_judged_at_the_heads_input(tmp_path, monkeypatch, is_cut_off):
    monkeypatch.setattr(head, "MOST_LOGITS", WORDS)
    folder = family("qwen3_moe", tmp_path / "model", vocab_size=WORDS)
    model = load(folder, target_modules=[], target_parameters=["down_proj"])
    if is_cut_off:
        for name, tensor in model.named_parameters():
            if tensor.requires_grad and "lora_A" in name:  # Its rows are by expert.
                tensor.register_hook(lambda gradient: gradient * (torch.arange(len(gradient))[:, None] < 8))
    replayer = train(model, folder, tmp_path, steps=2, shape=(2, 24) if is_cut_off else (1, 6))
    assert replayer.head
    made = _count_logits(model)
    idle = measure_coverage(replayer).no_gradient
    assert idle.experts.count > 0
    assert (idle.influence > 0, sum(made) > 10) == (is_cut_off, is_cut_off)
