"""Joins the observers and the trainers' watches, and passes on what each of them sees."""

import math
from functools import partial
from typing import Any

import torch

from .. import wire
from ..blame import own_work
from ..compiling import stop_compiling
from ..job import Job
from ..layouts import has_flat_shards, layout_of
from ..patching import Imports
from ..peers import Peers
from ..recorder import Recorder
from ..subject.architecture import Architecture
from ..subject.batch import Batch, Call
from ..subject.finding import architecture_of, unwrapped
from ..subject.subject import Subject
from ..tensors import norm
from ..trainers import Evaluation, Events, ShardedOptimizer, Statement, watches
from .batches import Batches
from .checkpoints import Checkpoints
from .non_finite import NonFiniteStop
from .optimizers import Optimizers
from .process_group import KeptProcessGroup
from .record import Record
from .sampling import Moment, Sampling
from .steps import describe_skipped, describe_window, rescale, take_snapshot
from .votes import Votes

_ALWAYS_WRITTEN = 50
_KEPT_EVALUATIONS = 3


class Training:
    def __init__(self, job: Job, recorder: Recorder, peers: Peers, imports: Imports) -> None:
        self.record: Record | None = None
        """None until the first optimizer step."""
        self.process_group = KeptProcessGroup()
        self._job = job
        self._recorder = recorder
        self._steps = recorder.facts.steps
        self._statement = Statement()
        self._peers = peers
        self._votes = Votes(peers)
        self._non_finite = NonFiniteStop(recorder, self._statement, self._votes)
        self._checkpoints = Checkpoints(job, recorder, self._statement, self._votes)
        self._batches = Batches(
            job, self._statement, on_model=self._on_model, on_batch=self._on_batch, on_loss=self._on_loss
        )
        self._optimizers = Optimizers(
            on_made=self._batches.expect_model_of,
            on_step=self._on_step,
            on_repeated_closure=self._batches.take_window,
            on_skip=self._on_skip,
            on_scale=self._on_scale,
        )
        self._sampling = Sampling(self._moment, keeps_generations="rollouts" in job.analyses)
        self._seen: list[Batch] = []
        self._evaluations: list[Evaluation] = []
        self._evaluated: Architecture | None = None
        self._stepped: set[int] = set()
        """The ids of the optimizers that have stepped since the last micro-batch."""
        self._is_in_sharded_step = False
        events = Events(
            logged=self._on_log,
            loss_scaled=self._on_scale,
            evaluating=self._on_evaluating,
            batch_of=self._evaluated_batch,
            evaluated=self._on_evaluated,
            sharded_step=self._on_sharded_step,
            sharded_step_made=self._on_sharded_step_made,
        )
        for kind in watches():
            watch = kind(job, self._statement, events)
            for module in kind.modules:
                imports.after(module, watch.attach)

    @property
    def _number(self) -> int:
        """Of the step that is under way."""
        return self._job.resume_step + len(self._steps) + 1

    def _moment(self) -> Moment:
        return self._number, sum(batch.used for batch in self._batches.window.batches)

    def is_midway(self) -> bool:
        report = self._statement.report
        return bool(self._batches.window.batches) or (report is not None and not report.ended)

    def note_leftovers(self) -> None:
        facts = self._recorder.facts
        facts.trainer = self._statement.report
        facts.unstepped_batches = sum(batch.used for batch in self._batches.window.batches)
        if self._batches.architecture is None and self._optimizers.steps:
            facts.unmeasured["steps"] = (
                f"An optimizer made {self._optimizers.steps} step(s), and no call of a trainable module led "
                "up to them. Call the model as model(...), and call backward on the loss."
            )
        elif facts.unstepped_batches and not self._optimizers.any_was_made:
            facts.unmeasured["steps"] = (
                "The job made no torch.optim.Optimizer, so its updates cannot be seen. Step one."
            )

    def finish(self) -> Record | None:
        """Stops observing. Without an optimizer step there is nothing to analyse."""
        for observer in (self._non_finite.anomalies, self._optimizers, self._batches, self._sampling):
            observer.close()
        stop_compiling()
        if self.record:
            self.record.seen = self._seen
            self.record.generations = self._sampling.generations
            self.record.evaluations = self._evaluations
            self.record.history.tracer.facts.samples = self._sampling.was_seen
            self.record.finish()
        return self.record

    # Micro-batches.

    def _on_model(self, architecture: Architecture, around: list[torch.nn.Module]) -> None:
        self._recorder.claim()
        if any(map(has_flat_shards, around)):
            self._recorder.facts.unmeasured["steps"] = "FSDP1 is not supported. Use FSDP2's fully_shard."
        self._non_finite.anomalies.watch(architecture.model, around)

    def _on_batch(self) -> None:
        self._non_finite.anomalies.next_batch()
        self._stepped.clear()
        self._recorder.batches += 1
        report = self._statement.report
        planned = f" of {report.planned_steps}" if report else ""
        self._recorder.heartbeat(f"step {self._number}{planned}")

    def _on_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._non_finite.note(self._number, "loss", loss, [])

    def _on_scale(self, scale: float) -> None:
        self._batches.scale = scale

    # Steps.

    def _append(self, step: wire.Step) -> None:
        self._steps.append(step)
        self._non_finite.anomalies.reset()
        if len(self._steps) <= _ALWAYS_WRITTEN or len(self._steps) % _ALWAYS_WRITTEN == 0:
            self._recorder.write(trainer=self._statement.report)

    @own_work
    def _on_skip(self) -> None:
        window = self._batches.take_window()
        self._non_finite.stop_if_any_rank_has_one(self._number)
        self._seen += window.batches
        self._append(describe_skipped(self._number, window, self._batches.scale))

    @own_work
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_in_sharded_step or "steps" in self._recorder.facts.unmeasured:
            return
        if self._batches.is_in_backward():
            self._recorder.facts.unmeasured["steps"] = (
                "An optimizer steps inside the backward pass, so there is no moment at which all gradients "
                "can be read. Step after the backward pass."
            )
            return
        # A second optimizer's step belongs to the same window.
        is_another = bool(self._stepped) and id(optimizer) not in self._stepped
        self._stepped.add(id(optimizer))
        architecture = self._batches.architecture
        if architecture is None or is_another or not (self.record or self._batches.window.batches):
            return
        with self._recorder.own_stage():
            self._record_step(self.record or self._begin(architecture, optimizer), optimizer)

    def _begin(self, architecture: Architecture, optimizer: torch.optim.Optimizer) -> Record:
        optimizers = self._optimizers.beside(optimizer)
        subject = Subject(architecture, optimizers)
        self.record = Record(
            subject,
            optimizers,
            self._batches.precision,
            self._statement,
            self._recorder,
            self._peers,
            largest_adapter=self._votes.largest("size", subject.adapter_bytes),
            called=self._non_finite.anomalies.called,
        )
        self._recorder.write(setup=self.record.setup)
        return self.record

    def _record_step(self, record: Record, optimizer: torch.optim.Optimizer) -> None:
        window = self._batches.take_window()
        step = describe_window(self._number, window)
        clip = self._optimizers.take_clip()
        snapshot = take_snapshot(record, step, window, optimizer, clip, self._batches.scale)
        if not math.isfinite(step.grad_norm):
            broken = [name for name, gradient in snapshot.gradients.items() if not gradient.isfinite().all()]
            self._non_finite.note(step.number, "gradient", step.grad_norm, broken)
        self._non_finite.stop_if_any_rank_has_one(step.number)
        digests = partial(self._optimizers.state_digests, record.optimizers, record.subject.layout)
        self._checkpoints.before_update(snapshot, digests)
        self._seen += window.batches
        record.history.add_step(snapshot)
        self._append(step)

    def _has_overflowed(self, optimizer: ShardedOptimizer) -> bool:
        if not optimizer.is_scaled or self._batches.architecture is None:
            return False
        layout = layout_of(self._batches.architecture.model)
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        gradients = filter(torch.is_tensor, map(layout.gathered_gradient, tensors))
        return not math.isfinite(norm(gradients))

    @own_work
    def _on_sharded_step(self, optimizer: ShardedOptimizer) -> None:
        if self._has_overflowed(optimizer):
            self._on_skip()
        else:
            self._on_step(optimizer)
        self._is_in_sharded_step = True

    @own_work
    def _on_sharded_step_made(self, squared_norm: float) -> None:
        self._is_in_sharded_step = False
        if self.record and self._steps[-1].skipped_at_scale is None:
            # Not by a vote, which gives up on a slow rank. All of them have just made this step together.
            self._peers.begin(f"given-{self._number}")
            given_norm = math.sqrt(self._peers.total(squared_norm))
            rescale(self.record.history.snapshots[-1], given_norm)

    # What the trainer reports.

    def _on_log(self, loss: float | None, reported_norm: float | None) -> None:
        if self._steps:
            self._steps[-1].logged_loss = loss
            self._steps[-1].reported_norm = reported_norm

    @own_work
    def _on_evaluating(self, model: torch.nn.Module) -> None:
        self._evaluated = self._batches.architecture or architecture_of(unwrapped(model), self._job)

    def _evaluated_batch(self, inputs: dict[str, Any]) -> Batch | None:
        assert self._evaluated
        batch = self._batches.batch_of(self._evaluated, Call((), inputs))
        return batch if batch.ids.numel() else None

    def _on_evaluated(self, evaluation: Evaluation) -> None:
        """Keeps the first ones and the latest."""
        evaluation.values = self.record.stash_adapter() if self.record else None
        if len(self._evaluations) == _KEPT_EVALUATIONS:
            outdated = self._evaluations.pop().values
            if outdated:
                outdated.discard()
        self._evaluations.append(evaluation)
