"""Encoder-decoders and classifiers under the built-in recipe, and a causal model that is called in parts."""

import json
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.nn import functional

from acceptance.planning import builtin_data
from acceptance.probe.rows.sequences import causal_sequences
from acceptance.probe.subject.batch import Batch, Call
from acceptance.probe.subject.saved_files import SavedFiles
from tests.probe.harness import built, declined, layers_of, load, tiny, wrong
from tests.probe.rank import Case
from tests.probe.test_methods import healthy


def case_with(folder, kind, shape, head):
    case = Case(folder, head=head, args={"max_steps": 2}, built=lambda model: built(kind, model, shape))
    if head != "seq2seq":
        for path, held_out in ((case.job.data, False), (case.job.holdout, True)):
            rows = builtin_data.with_classes(8, head, held_out=held_out)
            Path(path).write_text("\n".join(map(json.dumps, rows)))
    return case


@pytest.mark.parametrize(
    ("kind", "shape", "head"),
    [
        ("t5", "encoder-decoder", "seq2seq"),
        ("bert", "encoder", "sequence-classification"),
        ("bert", "encoder", "token-classification"),
    ],
)
def test_another_head_is_replayed_rebuilt_and_reloaded(tmp_path, kind, shape, head):
    case = case_with(tmp_path, kind, shape, head)
    facts = healthy(case.launch())
    assert facts.unmeasured == {}
    assert min(row for batch in facts.rows.batches for row in batch) >= 0
    layers = case.launch("layers").layers
    assert (wrong(layers), declined(layers)) == (set(), {})
    assert case.launch("reload").reload.reload_error < 1e-4


def test_a_backbone_with_a_chunked_loss_is_judged_as_the_whole_model(tmp_path):
    folder = tiny("llama", tmp_path / "model")
    model = load(folder)

    def loss_of(ids, labels):
        hidden = model.base_model.model.model(input_ids=ids).last_hidden_state[:, :-1]
        chunks = zip(hidden.split(7, dim=1), labels[:, 1:].split(7, dim=1), strict=True)
        return sum(functional.cross_entropy(model.lm_head(part).mT, wanted) for part, wanted in chunks)

    layers = layers_of(model, folder, tmp_path, loss_of=loss_of)
    assert (wrong(layers), declined(layers), len(layers.parts)) == (set(), {}, 5)


@pytest.mark.parametrize(("eos", "attended"), [(0, [3, 3]), (9, [2, 3])])
def test_an_end_token_of_0_is_not_taken_for_padding(eos, attended):
    ids = torch.tensor([[5, 6, 0, 0, 0], [5, 6, 0, 0, 0]])
    labels = torch.tensor([[-100, 6, -100, -100, -100], [-100, 6, 0, -100, -100]])
    sequences = causal_sequences(Batch(Call((), {}), ids, labels=labels), eos)
    assert [sum(sequence.attended) for sequence in sequences] == attended


def test_tensors_are_found_in_each_kind_of_file(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3))
    torch.save(module, tmp_path / "whole.pt")
    torch.save({"epoch": 1, "state": module.state_dict()}, tmp_path / "last.ckpt")
    checkpoint.save({"model": module.state_dict()}, checkpoint_id=tmp_path / "final", no_dist=True)
    (tmp_path / "notes.pt").write_text("no tensors")
    indexes = SavedFiles(tmp_path).at_any_depth()
    keys = {"whole.pt": "0.weight", "last.ckpt": "state.0.weight", "final/.metadata": "model.0.weight"}
    assert "notes.pt" not in indexes
    assert all(indexes[path][key].load().equal(module[0].weight) for path, key in keys.items())
