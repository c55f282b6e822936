"""Runs the trained model on recorded batches, with any values of the adapter.

Under FSDP2 a forward pass is a collective, so every analysis makes the same number on each rank.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import torch

from .. import routing
from ..blame import NotUnderstoodError
from ..job import Job
from ..observers.record import Record
from ..peers import Peers
from ..recorder import Recorder
from ..subject.architecture import Outputs
from ..subject.batch import Batch, Call
from ..subject.quantisation import must_stay_in_training_mode
from ..tensors import Tensors
from .head import SHORT, Head


class Passes:
    def __init__(self, job: Job, recorder: Recorder, peers: Peers, training: Record) -> None:
        self.job = job
        self.recorder = recorder
        self.peers = peers
        self.training = training
        self.subject = training.subject
        self.architecture = training.subject.architecture
        self.layout = training.subject.layout
        self.adapter = training.subject.adapter
        self.snapshots = training.history.snapshots[: 1 if self.subject.unsampled else None]
        """Those that can be done again. Of a sampled model, only the first step's weights are all known."""
        self.initial = self.snapshots[0].values
        self.final = training.final
        self.interrupted = False
        """Whether a pass has ended in an exception."""
        self.outputs = Outputs(None)
        """Of the last pass, but for its logits."""

    @property
    def first_batch(self) -> Batch:
        return self.snapshots[0].batches[0]

    @cached_property
    def head(self) -> Head:
        batches = [batch for snapshot in self.snapshots for batch in snapshot.batches]
        most_tokens = max(self.peers.gather(max(batch.ids.numel() for batch in batches)))

        def short_pass() -> torch.Tensor:
            ids = self.first_batch.ids[:1, :SHORT].clone()
            sample = self.architecture.sample(self.first_batch, ids, torch.ones_like(ids))
            return self.run(sample.call, sample)

        with routing.unobserved():
            return Head(self.architecture, most_tokens, short_pass)

    def setting(self, name: str) -> float | None:
        """Returns a field of the job, or where the case leaves it open, what the trainer says."""
        stated: float | None = getattr(self.job, name)
        return self.training.statement.settings.get(name) if stated is None else stated

    def put(self, values: Tensors) -> None:
        self.training.unsampled.put(final=values is self.final)
        self.subject.set_values(values.items())

    def set_mode(self, *, training: bool) -> None:
        for module, was_training in self.training.modes:
            module.training = was_training and (training or must_stay_in_training_mode(module))

    @contextmanager
    def in_mode(self, *, training: bool) -> Iterator[None]:
        modes = [(module, module.training) for module, _ in self.training.modes]
        self.set_mode(training=training)
        try:
            yield
        finally:
            for module, was_training in modes:
                module.training = was_training

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        try:
            yield
        except NotUnderstoodError:  # It is about the output of a pass that has ended.
            raise
        except Exception:
            self.interrupted = True
            raise

    def run(self, call: Call, batch: Batch, model: torch.nn.Module | None = None) -> torch.Tensor:
        """Makes the call on the device and in the precision of training, and returns the logits."""
        self.recorder.heartbeat()
        self.subject.ensure_whole()
        device = self.training.precision.device
        autocast = self.training.precision.autocast
        on_device = call.changed(lambda tensor: tensor.to(device, copy=True))
        with self.in_pass(), torch.autocast(device.type, autocast, enabled=autocast is not None):
            outputs = self.architecture.run(on_device, batch, model)
        self.outputs = outputs._replace(logits=None)
        return outputs.logits

    def _restore_randomness(self, batch: Batch) -> None:
        """With the generator as it was, dropout draws the masks that it drew in training."""
        if batch.random_state is None:
            return
        on_cpu, on_gpu = batch.random_state
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, self.training.precision.device)

    def _add_neftune(self, embedding: torch.nn.Module, _args: object, output: torch.Tensor) -> torch.Tensor:
        """Adds noise from U(-1, 1) * alpha / sqrt(T * D). A trainer has taken its own hook away by now."""
        if not embedding.training:
            return output
        size = (self.setting("neftune_alpha") or 0) / math.sqrt(output.shape[1] * output.shape[2])
        return output + torch.zeros_like(output).uniform_(-size, size)

    def logits(self, batch: Batch, *, router_logits: bool = False) -> torch.Tensor:
        """Returns (B, U, C), as training computed them for the batch."""
        self.architecture.ensure_planned_head()
        head = self.head  # Finding it may take a pass, which must not come after this one.
        self._restore_randomness(batch)
        call = self.architecture.call_for_logits(batch, router_logits=router_logits)
        embedding = self.architecture.embedding
        with ExitStack() as hooks:
            if self.setting("neftune_alpha") and embedding is not None:
                hooks.callback(embedding.register_forward_hook(self._add_neftune).remove)
            logits = self.run(call, batch)
        if head.is_intercepted:
            return logits
        return self._beside_the_targets(logits, batch)

    def _beside_the_targets(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self.job.head == "causal" and logits.shape[1] == batch.ids.shape[1] - 1:
            logits = torch.nn.functional.pad(logits, (0, 0, 0, 1))  # The last position predicts nothing.
        due = batch.targets.shape if batch.is_labelled else logits.shape[:2]
        if logits.dim() != 3 or logits.shape[:2] != due:
            raise NotUnderstoodError(
                f"The model's output has the shape {list(logits.shape)}, and its labels {list(due)}. "
                "State what it predicts under 'head'."
            )
        return logits

    def token_logps(self, batch: Batch, targets: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
        """Returns (B, U): each target's exact log-probability, or 0 for none, with no gradient."""
        with torch.no_grad():
            losses, _ = self.head.by_token(
                partial(self.logits, batch), targets, torch.sum, temperature=temperature
            )
        return -losses

    def logits_at(self, batch: Batch, places: torch.Tensor) -> torch.Tensor:
        """Returns (N, C), for the N positions at which `places` (B, U) is true."""
        return self.head.logits_at(partial(self.logits, batch), places).cpu()
