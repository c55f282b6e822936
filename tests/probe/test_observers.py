"""Each observer, on a rank that trains in this process."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from acceptance.probe.blame import is_own
from acceptance.probe.observers import history
from acceptance.probe.serving import client
from tests.probe.rank import Case

SMOKE = {"depth": "smoke"}
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_steps_setup_and_what_the_trainer_says(tmp_path):
    facts = Case(tmp_path, args={"max_grad_norm": 0.5, "gradient_checkpointing": True}).launch(analyses=[])
    assert [step.batch_sizes for step in facts.steps[:3]] == [[2, 2], [2, 2], [2]]
    assert [step.learning_rate for step in facts.steps] == pytest.approx(
        [1e-3 * (1 - n / 6) for n in range(6)]
    )
    for step in facts.steps:
        assert (step.clip, step.update_norm > 0) == (0.5, True)
        assert step.logged_loss == pytest.approx(sum(step.backward_losses), abs=1e-3)
        assert step.grad_norm == pytest.approx(min(step.reported_norm, 0.5), rel=1e-3)
    setup = facts.setup
    assert (setup.sharding, setup.dtype, setup.checkpointing, setup.adapter_tensors) == (
        "replicated",
        "fp32",
        True,
        28,
    )
    assert (setup.lora.ranks, setup.lora.scalings, setup.lora.untargeted) == ([8], [3.0], [])
    assert (facts.trainer.planned_steps, facts.trainer.ended, facts.unstepped_batches) == (6, True, 0)
    assert (facts.state, facts.saved, facts.replay) == ("finished", None, None)


def test_code_counts_as_used_when_it_runs_and_not_when_it_is_imported(tmp_path):
    wheel = {
        "files": ["peft/tuners/lora/layer.py"],
        "modules": ["peft"],
        "expected": True,
        "native_only": False,
        "changed": [],
    }
    exercises = ["peft.tuners.lora.layer:Linear.forward", "peft.tuners.ia3", "libtorch_cpu.so"]
    usage = Case(tmp_path, **SMOKE).launch(analyses=[], candidates={"peft": wheel}, exercises=exercises).usage
    assert usage.ran["peft"].startswith("peft.tuners.lora.layer.")
    assert set(usage.exercised) == {exercises[0], exercises[2]}
    assert usage.origins["peft"].startswith(sys.prefix)


@pytest.mark.parametrize(
    ("where", "direction", "spoil"),
    [("loss", "forward", lambda x: x * math.nan), ("gradient", "backward", lambda x: x + (x * 0).sqrt())],
)
def test_a_nan_is_traced_to_its_module_before_the_update(tmp_path, monkeypatch, where, direction, spoil):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: spoil(forward(self, x)))
    facts = Case(tmp_path, **SMOKE).launch()
    found = facts.non_finite
    assert (found.where, found.direction, found.module.endswith(".mlp"), facts.steps) == (
        where,
        direction,
        True,
        [],
    )


def test_both_sides_of_a_resume_are_digested_alike(tmp_path):
    case = Case(tmp_path, lora={"lora_dropout": 0.1})
    saved = case.launch(analyses=["final_distance"], save_step=1, hands_over=True).saved_state
    assert saved == case.launch("interrupt", save_step=1, stop=True).saved_state
    checkpoint = str(tmp_path / "saved/checkpoint-1")
    resumed = case.launch("resume-1", resume_step=1, resume_from=checkpoint, analyses=["final_distance"])
    assert saved == resumed.resumed_state
    assert saved.parts.keys() >= {"adapter", "optimizer exp_avg", "scheduler", "step counter"}
    assert ([step.number for step in resumed.steps], resumed.final_distance) == ([2, 3, 4, 5, 6], 0)


def test_the_meter_times_rows_of_the_asked_length(tmp_path):
    perf = Case(tmp_path).launch("perf-16", warm_up=2, length=16).perf
    assert (perf.shortest_row, perf.longest_row, len(perf.step_seconds)) == (16, 16, 4)
    assert perf.tokens_per_second > 0 < perf.peak_host


def test_a_failure_while_recording_is_the_probes_own(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "squared", lambda _tensor: torch.empty(2**60))
    with pytest.raises(RuntimeError) as raised:
        Case(tmp_path, **SMOKE).launch()
    assert is_own(raised.value)
    assert '"probe": "failed"' in (tmp_path / "launches/train/rank-0.progress").read_text()


def test_a_script_that_shards_its_model(tmp_path, monkeypatch):
    store = f"file://{tmp_path / 'group'}"
    start = torch.distributed.init_process_group
    monkeypatch.setattr(
        torch.distributed, "init_process_group", lambda kind: start(kind, store, rank=0, world_size=1)
    )
    script = {"recipe": "script", "script": [str(EXAMPLES / "fsdp2/train.py")], "depth": "standard"}
    facts = Case(tmp_path, args={"max_grad_norm": 0.5, "max_steps": 2}, **script).launch()
    assert (facts.setup.sharding, facts.errors, facts.steps[0].clip) == ("fsdp2", {}, 0.5)
    assert (facts.saved.compared, facts.saved.different.count, facts.base.different.count) == (28, 0, 0)
    assert max(step.grad_error for step in facts.replay) < 1e-5


SERVER = """
import http.server, json, sys, textwrap
class Chat(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers()
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.do_GET()
        choice = {"message": {"content": textwrap.shorten(asked, 99)}, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"choices": [choice], "usage": {"completion_tokens": 3}}).encode())
http.server.HTTPServer((sys.argv[1], int(sys.argv[2])), Chat).serve_forever()
"""


def test_a_server_is_asked_and_its_code_is_watched(tmp_path, monkeypatch, request):
    start = subprocess.Popen

    def started(*args, **kwargs):
        request.addfinalizer((server := start(*args, **kwargs)).kill)
        return server

    monkeypatch.setattr(client.subprocess, "Popen", started)
    serve = {
        "command": [sys.executable, "-c", SERVER, "{host}", "{port}"],
        "adapter": None,
        "name": "{model}",
    }
    serve |= {"ready": "/", "question": "Where?", "max_tokens": 9, "request": {}}
    facts = Case(tmp_path).launch("serve", serve=serve, exercises=["textwrap:shorten"])
    assert (facts.answer.text, facts.answer.completion_tokens) == ("Where?", 3)
    assert list(facts.usage.exercised) == ["textwrap:shorten"]
