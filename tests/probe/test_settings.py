"""Evaluations, further terms of the loss, and rows as users keep them."""

import json
from pathlib import Path

import pytest
import transformers

from acceptance.planning.row_forms import as_row
from benchmarks.stacks import rows
from tests.probe.rank import Case
from tests.probe.test_analyses import after, analysed


def test_an_evaluation_is_replayed_on_its_own_batches(tmp_path):
    args = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 3}
    facts = Case(tmp_path, args=args).launch(analyses=["rows", "evaluations"])
    assert [(run.step, run.sequences, run.due) for run in facts.evaluations] == [(1, 7, 7), (2, 7, 7)]
    for run in facts.evaluations:
        assert run.losses["batches, by their rows"] == pytest.approx(run.reported, rel=1e-5)
        assert "batches" not in run.losses
    assert facts.rows.reading.unevaluated == []


@pytest.mark.parametrize("term", [{"label_smoothing_factor": 0.2}, {"neftune_noise_alpha": 5}], ids=str)
def test_a_further_term_is_replayed(tmp_path, term):
    args = {"max_steps": 1, "gradient_accumulation_steps": 1}
    facts = Case(tmp_path, args=args | term).launch(analyses=["replay"])
    assert facts.replay[0].losses["token-mean"] == pytest.approx(facts.steps[0].backward_losses[0], rel=1e-5)
    assert (facts.replay[0].grad_error < 1e-4, set(term.values()) <= set(facts.replay[0].terms.values())) == (
        True,
        True,
    )


@pytest.mark.parametrize("name", ["QUIZ", "LETTERS", "SPECIAL_TEXT", "WEIGHTED", "TOOLS", "TEXT"])
def test_awkward_rows_give_no_finding(tmp_path, name):
    case, data = Case(tmp_path, args={"num_train_epochs": 1}), getattr(rows, name)
    Path(case.job.data).write_text("\n".join(json.dumps(as_row(row)) for row in data))
    found = case.launch(analyses=["rows"]).rows
    assert sorted(row for batch in found.batches for row in batch) == list(range(len(data)))
    assert not any(
        found.reading.found[kind].count for kind in ("altered", "misrendered", "supervised_unweighted")
    )
    assert not any(getattr(one, "count", 0) for one in vars(found).values() if not isinstance(one, list))


def test_a_changed_letter_is_found(tmp_path, monkeypatch):
    def change(batch, *_):
        for key in ("input_ids", "labels"):
            batch[key] = batch[key].masked_fill(batch[key] == ord("J"), ord("j"))
        return batch

    after(monkeypatch, transformers.DataCollatorForSeq2Seq, "__call__", change)
    found = analysed(tmp_path, "rows").rows
    assert found.reading.found["altered"].count + found.unrecognised.count == 8
