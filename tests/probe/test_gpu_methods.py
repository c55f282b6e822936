"""The probe under torch.compile, with batches that a wrapper moves, and with ranks that are slow or many."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch

from acceptance.probe.analyses.replay import replay_steps
from acceptance.probe.blame import is_own
from acceptance.probe.job import Job
from acceptance.probe.layouts import Layout
from acceptance.probe.observers import training, votes
from acceptance.probe.observers.unsampled import Unsampled
from acceptance.probe.peers import Peers
from acceptance.probe.stash import Stash
from acceptance.probe.subject.finding import device_of
from tests.probe.harness import load, make_job, tiny, train


@pytest.fixture
def graphs():
    """A backend that notes the graphs that it is given."""
    seen = []

    def backend(graph, _inputs):
        seen.append(graph)
        return graph

    backend.seen = seen
    torch.compiler.set_stance("default")
    torch.compiler.reset()
    yield backend
    torch.compiler.reset()


@pytest.mark.parametrize("what", ["model", "in-place", "functions"])
def test_a_full_graph_stays_whole_and_is_compiled_once(tmp_path, monkeypatch, graphs, what):
    model = called = load(tiny("llama", tmp_path / "model"))
    options = {"fullgraph": True, "backend": graphs}
    if what == "model":
        called = torch.compile(model, **options)
    elif what == "in-place":
        model.compile(**options)
    else:
        mlp = type(model.model.model.layers[0].mlp)
        monkeypatch.setattr(mlp, "forward", torch.compile(mlp.forward, **options))
    replayer = train(called, tmp_path / "model", tmp_path, steps=2, autocast=torch.bfloat16)
    assert replayer.training.setup.dtype == "bf16"
    assert max(step.grad_error for step in replay_steps(replayer)) < 0.02
    assert len(graphs.seen) == 1


def test_a_full_graph_around_the_models_call_is_not_held_against_the_wheel(tmp_path, graphs):
    model = load(tiny("llama", tmp_path / "model"))
    whole = torch.compile(lambda ids, labels: model(ids, labels=labels).loss, fullgraph=True, backend=graphs)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as raised:
        train(model, tmp_path / "model", tmp_path, loss_of=whole)
    assert is_own(raised.value)


def test_a_graph_that_the_wheel_breaks_is(tmp_path, monkeypatch, graphs):
    model = load(tiny("llama", tmp_path / "model"))
    mlp = type(model.model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda _self, hidden: torch._dynamo.graph_break() or hidden)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as raised:
        train(torch.compile(model, fullgraph=True, backend=graphs), tmp_path / "model", tmp_path)
    assert not is_own(raised.value)


@pytest.mark.parametrize("place", ["cuda:1", "cpu"])
def test_a_batch_on_the_cpu_computes_where_the_model_is(place):
    with torch._subclasses.FakeTensorMode():
        weight = torch.empty(2, device=place)
    module = SimpleNamespace(parameters=lambda: [torch.zeros(1), weight])
    assert device_of(module, torch.zeros(1)) == torch.device(place)


def on_two_ranks(folder, work):
    """Calls `work` with the peers of each rank, in a thread of its own."""
    job = make_job(folder, folder)
    given = {one.name: getattr(job, one.name) for one in fields(job)} | {"stamp": {"world_size": 2}}
    ranks = [Peers(type("Rank", (Job,), {"rank": rank})(**given)) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, range(2), ranks))


def test_zeros_norm_is_of_all_ranks_after_a_vote_that_came_late(tmp_path, monkeypatch):
    monkeypatch.setattr(votes, "_PATIENCE_SECONDS", 0)
    norms = []
    monkeypatch.setattr(training, "rescale", lambda _snapshot, norm: norms.append(norm))

    def step(rank, peers):
        record = SimpleNamespace(history=SimpleNamespace(snapshots=[None]))
        own = SimpleNamespace(_peers=peers, _votes=votes.Votes(peers), _number=1, record=record)
        own._steps = [SimpleNamespace(skipped_at_scale=None)]
        time.sleep(0.3 * rank)
        answer = own._votes.largest("step-1", rank)
        training.Training._on_sharded_step_made(own, [9.0, 16.0][rank])
        return answer

    assert on_two_ranks(tmp_path, step) == [0, 1]  # Rank 0 gave up on the vote.
    assert norms == [5.0, 5.0]


def test_ranks_that_hold_the_same_weights_write_them_once(tmp_path):
    def follow(rank, peers):
        tensors = {name: torch.full((256,), 1.0) for name in "abcd"}
        paths = (tmp_path / f"stash-{rank}-{number}" for number in range(2))
        unsampled = Unsampled(tensors, Layout(None), lambda pairs: Stash(next(paths), pairs), peers)
        for name in "abc":
            tensors[name] += 1
        tensors["a"] += rank
        unsampled.finish()
        unsampled.put(final=False)
        return [float(tensor.mean()) for tensor in tensors.values()], unsampled.unmoved(0.1), unsampled.digest

    values, unmoved, digests = zip(*on_two_ranks(tmp_path, follow), strict=True)
    assert values == ([1.0] * 4, [1.0] * 4)
    assert (unmoved[0][0] & unmoved[1][0], unmoved[0][1] | unmoved[1][1]) == ({"d"}, {"d"})
    assert digests[0] != digests[1]
    assert sum(path.stat().st_size for path in tmp_path.glob("stash-*")) == 2 * 4 * 256 * 4
