"""Runs the trained model again, on recorded batches and with any values of the adapter.

Under FSDP2 a forward pass is a collective, so every analysis makes the same number on each rank.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from .. import routing
from ..encoding import load_tokenizer
from ..job import Job
from ..observers.batches import Batch
from ..observers.training import Training
from ..peers import Peers
from ..recorder import Recorder
from ..tasks import Task
from ..tensors import digest, map_tensors
from .head import Head

# With any of these a model may take a fused path and return no logits, or only some.
_LOSS_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "num_logits_to_keep")


class Clipping(NamedTuple):
    """What a step's clipping multiplied the autograd and the external gradients by, and the norm before."""

    inside: float
    outside: float
    norm: float


class Replayer:
    def __init__(self, job: Job, recorder: Recorder, peers: Peers, training: Training) -> None:
        self.job, self.recorder, self.peers, self.training = job, recorder, peers, training
        self.parameters, self.layout = training.parameters, training.parameters.layout
        self.task: Task = import_module(f"..tasks.{job.task}", __package__).TASK(self)
        self.adapter = training.parameters.adapter
        self.snapshots = training.history.snapshots
        self.device = training.batches.device
        self.initial, self.final = self.snapshots[0].values, training.final
        self.interrupted = False
        """Whether a pass has ended in an exception."""
        self.clippings: dict[int, Clipping] = {}
        peers.begin("placement")
        external = {
            name: digest([self.initial[name]]) for name, entry in self.adapter.items() if entry.external
        }
        everyones = peers.gather(external)
        self.collective = self.layout.collective or any(everyones)
        """Whether ranks may wait for each other inside a pass."""
        alike = all(other == external for other in everyones)
        self.rank_local = set() if alike else set(external)
        """Tensors that this rank holds for itself. All others are the same on every rank."""

    @cached_property
    def head(self) -> Head:
        inputs = [batch.ids for snapshot in self.snapshots for batch in snapshot.batches]
        tokens = max(self.peers.gather(max(ids.numel() for ids in inputs)))
        with routing.unobserved():
            return Head(self.parameters.model, tokens, partial(self.call, input_ids=inputs[0][:1, :8]))

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.job.model, self.job.args)

    def owns(self, name: str) -> bool:
        """True on exactly one rank for each tensor, so that sums over ranks count it once."""
        return self.job.rank == 0 or name in self.rank_local

    def set_mode(self, *, training: bool) -> None:
        for module, was_training in self.training.modes:
            module.training = training and was_training

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.interrupted = True
            raise

    def call(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.recorder.beat()
        args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(self.device, copy=True))
        autocast = self.training.batches.autocast
        with self.in_pass(), torch.autocast(self.device.type, autocast, enabled=autocast is not None):
            output = self.parameters.model(*args, **kwargs)
        return (
            output["logits"]
            if isinstance(output, Mapping)
            else output[0]
            if isinstance(output, tuple)
            else output
        )

    def restore_randomness(self, batch: Batch) -> None:
        """With the generator as it was, dropout draws the masks that it drew in training."""
        if batch.random_state:
            torch.set_rng_state(batch.random_state[0])
            if batch.random_state[1] is not None:
                torch.cuda.set_rng_state(batch.random_state[1], self.device)

    def logits(self, batch: Batch) -> torch.Tensor:
        self.restore_randomness(batch)
        # Flags such as `skip_logits` or `fused_lm_head` select a fused loss as well.
        kwargs = {k: v for k, v in batch.kwargs.items() if k not in _LOSS_INPUTS and v is not True}
        return self.call(*batch.args, **kwargs)

    def logits_at(self, batch: Batch, places: torch.Tensor) -> torch.Tensor:
        return self.head.logits_at(partial(self.logits, batch), places).cpu()

    def summed(self, batch: Batch, weight: float | None = None) -> float:
        """The task's loss. With a weight, that multiple of its gradient is left on the parameters."""
        with torch.set_grad_enabled(weight is not None):
            total, loss = self.task.summed(batch)
            if weight is not None:
                # Reentrant checkpointing refuses torch.autograd.grad.
                with self.in_pass():
                    (loss * weight).backward()
        return total

    def loss(self, batches: list[Batch], weights: list[float]) -> float:
        """The weighted loss over all ranks, by forward passes alone."""
        sums = [self.summed(batch) for batch in batches]
        return self.peers.total(sum(weight * value for weight, value in zip(weights, sums, strict=True)))
