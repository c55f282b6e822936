"""Joins the observers: at each optimizer step it records the window that led up to it."""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from .. import wire
from ..blame import own_work
from ..job import Job
from ..layouts import layout_of
from ..naming import matches
from ..patching import Imports, wrap
from ..peers import PeerError, Peers
from ..recorder import Recorder, names
from ..stash import Stash
from ..tensors import Pairs, Tensors, can_move, digest, norm, ratio, sketch
from ..weight_files import ModelFiles, files_of
from .anomalies import Anomalies
from .base import Base
from .batches import Batches, Window
from .deepspeed import DeepSpeedWatch, Unflattened
from .evaluation import Evaluations
from .history import History, Snapshot
from .optimizers import Optimizers
from .parameters import Parameters
from .placement import Group, optimizer_groups
from .setup import describe_setup, weights_dtype
from .trainer import TrainerWatch
from .unsampled import Unsampled

_NON_FINITE_EXIT = 70
_VOTE_SECONDS = 30
_ALWAYS_WRITTEN = 50
_SKETCH = 128


class Training:
    parameters: Parameters
    history: History
    final: Stash
    setup: wire.Setup
    groups: list[Group]
    unsampled: Unsampled
    base: Base
    loaded: wire.Base | None = None
    """Of weights that are trained, as they began."""
    files: ModelFiles
    modes: list[tuple[torch.nn.Module, bool]]
    """Each module, and whether it was in training mode."""

    def __init__(self, job: Job, recorder: Recorder, peers: Peers, imports: Imports) -> None:
        self._job, self._recorder, self._peers = job, recorder, peers
        self.steps = recorder.facts.steps
        self.frozen = dict.fromkeys(job.freeze, 0)
        self._active: list[torch.optim.Optimizer] = []
        self._stepped: set[int] = set()
        self._clip: tuple[float, float] | None = None
        self._voting = True
        self._destroy_asked = False
        self._anomalies = Anomalies()
        self.batches = Batches(self._on_model, self._on_batch, self._on_loss)
        self._optimizers = Optimizers(self._on_step, self._on_skip, self._on_scale, self._on_clip)
        self._trainer = TrainerWatch(job, self._on_log, self._on_labels)
        self._evaluations = Evaluations(self._stash_adapter)
        self.evaluations = self._evaluations.kept
        self._deepspeed = DeepSpeedWatch(self._on_zero_step, self._on_given, self._on_scale)
        self._unscaled: Snapshot | None = None
        imports.after("transformers.trainer", self._attach)
        imports.after("deepspeed.runtime.engine", self._deepspeed.attach)
        self._allow_destroy = wrap(dist, "destroy_process_group", self._defer_destroy)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.batches.autocast or self.batches.activations or weights_dtype(self.parameters)

    @property
    def told(self) -> dict[str, Any]:
        return self._trainer.told

    def _attach(self, module: Any) -> None:
        self._trainer.attach(module)
        if {"rows", "evaluations"} & set(self._job.analyses):
            self._evaluations.attach(module)

    def _stash_adapter(self) -> Stash | None:
        if not self._active:
            return None
        self.parameters.layout.settle()
        return self.history.stash(self.parameters.values())

    @property
    def _number(self) -> int:
        return self._job.resume_step + len(self.steps) + 1

    def is_midway(self) -> bool:
        report = self._trainer.report
        return bool(self.batches.window.batches) or (report is not None and not report.ended)

    def note_leftovers(self) -> None:
        self._recorder.facts.trainer = self._trainer.report
        self._recorder.facts.unstepped_batches = sum(batch.used for batch in self.batches.window.batches)

    def finish(self) -> bool:
        """Stops observing. False if no optimizer step was seen, which leaves nothing to analyse."""
        for observer in (self._anomalies, self._optimizers, self.batches):
            observer.close()
        if self._active:
            self.final = self._stash_adapter() or self.history.stash(iter(()))
            self.history.close_step(self.final)
            self.unsampled.finish()
            self.parameters.layout.take_over([entry.parameter for entry in self.parameters.adapter.values()])
        return bool(self._active)

    def _defer_destroy(self, destroy: Callable[..., Any], group: Any = None) -> None:
        # A sharded model cannot be analysed without its process group.
        if group is None or group is dist.group.WORLD:
            self._destroy_asked = True
        else:
            destroy(group)

    def release_group(self) -> None:
        self._allow_destroy()
        if self._destroy_asked and dist.is_initialized():
            dist.destroy_process_group()

    @own_work
    def _on_model(self, outer: torch.nn.Module) -> None:
        self._recorder.claim()
        self._anomalies.watch(outer, self.batches.model)

    def _on_batch(self) -> None:
        self._anomalies.next_batch()
        self._stepped.clear()
        self._recorder.batches += 1
        planned = f" of {self._trainer.report.planned_steps}" if self._trainer.report else ""
        self._recorder.beat(f"step {self._number}{planned}")

    def _on_labels(self, inputs: Any) -> None:
        self.batches.announced = inputs

    def _on_scale(self, scale: float) -> None:
        self.batches.scale = scale

    def _on_clip(self, limit: float, total: float) -> None:
        self._clip = (limit, total)

    def _on_log(self, loss: float | None, reported_norm: float | None) -> None:
        if self.steps:
            self.steps[-1].logged_loss, self.steps[-1].reported_norm = loss, reported_norm

    def _on_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._note_non_finite("loss", loss, [])

    def _note_non_finite(self, where: Literal["loss", "gradient"], value: float, tensors: list[str]) -> None:
        if not self._recorder.facts.non_finite:
            source = self._anomalies.first or {}
            self._recorder.write(
                non_finite=wire.NonFinite(
                    step=self._number, where=where, value=value, tensors=names(tensors), **source
                )
            )

    def _of_all(self, topic: str, value: float) -> list[float]:
        """Each rank's. One that a fault keeps from its step must not hang the others."""
        if self._voting:
            self._peers.begin(topic)
            deadline = time.monotonic() + _VOTE_SECONDS
            with suppress(PeerError):
                return self._peers.gather(value, give_up=lambda _rank: time.monotonic() > deadline)
            self._voting = False
        return [value]

    def _largest(self, topic: str, value: int) -> int:
        return int(max(self._of_all(topic, value)))

    def _stop_if_non_finite(self) -> None:
        if self._largest(f"step-{self._number}", bool(self._recorder.facts.non_finite)):
            self._recorder.write(state="non-finite", trainer=self._trainer.report)
            print(
                f"train-acceptance: a value is not finite; stopping before update {self._number}", flush=True
            )
            sys.stderr.flush()
            self._largest("stopping", True)  # The launcher ends all ranks as soon as one has exited.
            os._exit(_NON_FINITE_EXIT)

    def _describe(self, window: Window) -> wire.Step:
        content = [t for b in window.batches for t in (b.ids, b.labels, b.shifted) if t is not None]
        return wire.Step(
            number=self._number,
            batch_sizes=[len(batch.ids) for batch in window.batches],
            model_losses=[batch.loss for batch in window.batches if batch.loss is not None],
            backward_losses=window.backward_losses,
            batches_digest=digest(content),
        )

    def _append(self, facts: wire.Step) -> None:
        self.steps.append(facts)
        self._anomalies.reset()
        if len(self.steps) <= _ALWAYS_WRITTEN or len(self.steps) % _ALWAYS_WRITTEN == 0:
            self._recorder.write(trainer=self._trainer.report)

    @own_work
    def _on_skip(self) -> None:
        window = self.batches.take_window()
        self._stop_if_non_finite()
        self.batches.seen += window.batches
        self._append(replace(self._describe(window), skipped_at_scale=self.batches.scale))

    def _begin(self, optimizer: torch.optim.Optimizer) -> None:
        model = self.batches.model
        self._active = self._optimizers.beside(optimizer)
        self.modes = [(module, module.training) for module in model.modules()]
        self.files = files_of(model, Path(self._job.model))
        self.parameters = Parameters(layout_of(model, self._job), self._active, self.files)
        self.history = History(
            self.parameters,
            self._job.rank_file("history"),
            self._largest("size", self.parameters.size),
            self._recorder.beat,
        )
        self.unsampled = Unsampled(self.parameters.unsampled, self.parameters.layout, self.history.stash)
        self.setup = describe_setup(
            self.parameters, self.files, self.batches.device, self.compute_dtype, self._anomalies.called
        )
        self.groups = optimizer_groups(self._active, self.parameters)
        self.setup.groups = [group.facts for group in self.groups]
        self._recorder.write(setup=self.setup)
        if "base" in self._job.analyses:
            self.base = Base(self.parameters.base, self.parameters.layout, self._recorder.beat).watch()
            if self.parameters.trains_weights:
                trained = {name: entry.parameter for name, entry in self.parameters.adapter.items()}
                own = Base(trained | self.parameters.unsampled, self.parameters.layout, self._recorder.beat)
                self.loaded = own.facts(self.files, self.compute_dtype, [], lambda _name: None)

    def _freeze(self) -> None:
        """The one place where the probe steers training: loss.overfit's own launch, when it asks."""
        for pattern in self._job.freeze:
            chosen = [entry for name, entry in self.parameters.adapter.items() if matches(name, pattern)]
            self.frozen[pattern] = len(chosen)
            for entry in chosen:
                entry.drop_gradient()

    def _gradients(self, optimizer: torch.optim.Optimizer) -> Pairs:
        gradients = self.parameters.gradients()
        # A fused optimizer is handed scaled gradients, and the scale.
        scale = getattr(optimizer, "grad_scale", None)
        return gradients if scale is None else ((name, g / float(scale)) for name, g in gradients)

    @own_work
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._deepspeed.stepping:
            return
        repeated = bool(self._stepped) and id(optimizer) not in self._stepped
        self._stepped.add(id(optimizer))
        if self.batches.model is None or repeated:
            return  # A second optimizer's step belongs to the same window.
        if self._active or self.batches.window.batches:
            with self._recorder.own_stage():
                self._record_step(optimizer)

    @own_work
    def _on_zero_step(self, optimizer: Any) -> None:
        tensors = (one for group in optimizer.param_groups for one in group["params"])
        gradient = layout_of(self.batches.model, self._job).gathered_gradient
        if optimizer.scaled and not math.isfinite(norm(filter(torch.is_tensor, map(gradient, tensors)))):
            self._on_skip()
        else:
            self._on_step(optimizer)
            self._unscaled = self.history.snapshots[-1] if self._active else None

    @own_work
    def _on_given(self, own_part: float) -> None:
        """DeepSpeed unscales and clips inside its step, so by how much is known only afterwards."""
        if snapshot := self._unscaled:
            given = math.sqrt(sum(self._of_all(f"given-{self._number}", own_part)))
            snapshot.facts.norm_before_clipping = snapshot.facts.grad_norm / snapshot.scale
            snapshot.gradients.factor = factor = ratio(given, snapshot.facts.grad_norm) or 1.0
            snapshot.facts.layer_norms = {k: v * factor for k, v in snapshot.facts.layer_norms.items()}
            snapshot.facts.grad_norm, snapshot.unsampled_norm = given, snapshot.unsampled_norm * factor
        self._unscaled = None

    def _record_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._active:
            self._begin(optimizer)
        self._freeze()
        window = self.batches.take_window()
        values, gradients = map(self.history.stash, (self.parameters.values(), self._gradients(optimizer)))
        self.history.close_step(values)
        self._note_update(facts := self._describe(window), optimizer, values, gradients)
        others = math.sqrt(self.unsampled.squared_gradient()) / float(
            getattr(optimizer, "grad_scale", None) or 1
        )
        facts.grad_norm = math.hypot(facts.grad_norm, others)
        if not math.isfinite(facts.grad_norm):
            broken = [name for name, gradient in gradients.items() if not gradient.isfinite().all()]
            self._note_non_finite("gradient", facts.grad_norm, broken)
        self._stop_if_non_finite()
        self._mind_checkpoint(values, gradients, facts.grad_digest)
        self.batches.seen += window.batches
        self.history.add_step(Snapshot(facts, window.batches, self.batches.scale, values, gradients, others))
        self._append(facts)

    def _clipped_by_hand(self, step: wire.Step) -> float | None:
        """The limit that the case states, or the recipe's default if the gradient's norm is just that."""
        if self._job.stated_clip is not None:
            return self._job.stated_clip
        default = self._job.args.get("max_grad_norm")
        return default if default and math.isclose(step.grad_norm, default, rel_tol=1e-2) else None

    def _note_clipping(self, step: wire.Step, optimizer: torch.optim.Optimizer) -> None:
        limit, step.norm_before_clipping = self._clip or (self._clipped_by_hand(step), None)
        self._clip = None
        if isinstance(optimizer, Unflattened):
            limit = optimizer.clip
        elif self._trainer.report:
            limit = self._trainer.clip
        else:
            step.reported_norm = step.norm_before_clipping
        step.clip = limit if limit and math.isfinite(limit) else None

    def _note_update(
        self, step: wire.Step, optimizer: torch.optim.Optimizer, values: Tensors, gradients: Tensors
    ) -> None:
        step.grad_norm, step.grad_digest = norm(gradients.values()), digest(gradients.values())
        self._note_clipping(step, optimizer)
        step.learning_rate, step.initial_rate = (
            max(float(group.get(key) or 0) for group in optimizer.param_groups)
            for key in ("lr", "initial_lr")
        )
        step.rates = [float(group.settings.get("lr") or 0) for group in self.groups]
        for name, gradient in gradients.items():
            if self.parameters.adapter[name].parameter.element_size() < 4:
                gradient = gradient * can_move(values[name], min(step.rates, default=0))
            step.nonzero_gradients += int(gradient.count_nonzero())

    def _bring_checkpoint(self) -> None:
        """Some trainers save to a folder of their own within the one that they are given."""
        own = Path(self._trainer.output or self._job.output, name := f"checkpoint-{self._job.save_step}")
        self._largest("saved", True)
        if self._job.rank == 0 and own.is_dir() and not Path(self._job.output, name).exists():
            shutil.move(own, Path(self._job.output, name))

    @property
    def saved_in(self) -> Path:
        """A script's Trainer may save elsewhere, or leave only the checkpoint of its last step."""
        top, trainer = self.parameters.saved_in(self._job.output), self._trainer
        if self._job.recipe != "script" or not trainer.report or any(top.glob("*.safetensors")):
            return top
        last = Path(trainer.output or top, f"checkpoint-{trainer.report.reported_steps}")
        own = self.parameters.saved_in(trainer.saved_to or last).absolute()
        return own if own.is_dir() and (trainer.saved_to or not any(top.glob("*.[bp][it]*"))) else top

    def _mind_checkpoint(self, values: Tensors, gradients: Tensors, gradient: str) -> None:
        """Both sides of a resume are digested at the same point: just before the following update."""
        resumed = self._job.resume_from is not None and not self._recorder.facts.resumed_state
        saved = (self._job.stop or self._job.hands_over) and not self._recorder.facts.saved_state
        saved = saved and self._number > (self._job.save_step or 0)
        if not (resumed or saved):
            return
        parts = {"adapter": digest(values.values())} | self._optimizers.state_digests(
            [getattr(optimizer, "flat", optimizer) for optimizer in self._active], self.parameters.layout
        )
        if self._trainer.report:
            parts["step counter"] = str(self._trainer.report.reported_steps)
        sums = sketch(gradients.values(), _SKETCH)
        state = wire.TrainingState(
            step=self._number - 1, parts=parts, next_gradient=gradient, next_sketch=sums
        )
        if resumed:
            self._recorder.write(resumed_state=state)
        if saved and not self._job.stop:
            self._recorder.write(saved_state=state)
        elif saved:
            self._bring_checkpoint()
            self._recorder.write(saved_state=state, state="waiting", trainer=self._trainer.report)
            self._recorder.beat("waiting for SIGTERM")
            while True:
                time.sleep(1)
