"""Runs the trained model again, on recorded batches and with any values of the adapter.

Under FSDP2 a forward pass is a collective, so every analysis makes the same number on each rank.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from .. import routing
from ..encoding import load_tokenizer
from ..job import Job
from ..observers.batches import Batch
from ..observers.history import Snapshot
from ..observers.trainer import SETTINGS
from ..observers.training import Training
from ..outputs import Outputs, call, classifier_in
from ..peers import Peers
from ..recorder import Recorder
from ..tasks import Task
from ..tensors import Tensors, digest, map_tensors, shape_of
from .head import SHORT, Head

# With any of these a model may take a fused path and return no logits, or only some.
_LOSS_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "num_logits_to_keep")
MOST_WORK = 5 * 10**10
"""Parameters times tokens."""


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
        self.snapshots = training.history.snapshots[: 1 if self.parameters.unsampled else None]
        """Those that can be done again. Of a sampled model, only the first step's weights are all known."""
        self.device = training.batches.device
        self.initial, self.final = self.snapshots[0].values, training.final
        self.interrupted = False
        """Whether a pass has ended in an exception."""
        self.clippings: dict[int, Clipping] = {}
        self.outputs = Outputs(None)
        """Of the last pass, but for its logits."""
        self.classifier = classifier_in(self.parameters.model)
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
            return Head(self.parameters.model, tokens, partial(self.call, input_ids=inputs[0][:1, :SHORT]))

    @cached_property
    def size(self) -> int:
        return sum(shape_of(tensor).numel() for tensor in self.parameters.model.parameters())

    @cached_property
    def is_costly(self) -> bool:
        tokens = sum(batch.ids.numel() for snapshot in self.snapshots for batch in snapshot.batches)
        return any(self.peers.gather(self.size * tokens > MOST_WORK))

    @cached_property
    def replayed(self) -> list[Snapshot]:
        """If all would be costly: the first step, and the latest with each pattern of micro-batches."""
        every = [snapshot for snapshot in self.snapshots if snapshot.batches]
        if not self.is_costly:
            return every
        patterns = self.peers.gather([tuple(snapshot.facts.batch_sizes) for snapshot in every])
        latest = {pattern: at for at, pattern in enumerate(zip(*patterns, strict=False))}
        return [snapshot for at, snapshot in enumerate(every) if at in (0, *latest.values())]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.job.model, self.job.args)

    def setting(self, name: str) -> float | None:
        """The case's, or else the Trainer's."""
        values = (getattr(self.job, name), *map(self.training.told.get, SETTINGS[name]))
        return next((value for value in values if isinstance(value, int | float)), None)

    def owns(self, name: str) -> bool:
        """True on exactly one rank for each tensor, so that sums over ranks count it once."""
        return self.job.rank == 0 or name in self.rank_local

    def put(self, values: Tensors) -> None:
        self.training.unsampled.put(final=values is self.final)
        self.parameters.set_values(values.items())

    def restore(self, values: Tensors) -> None:
        """Puts those of a snapshot, or the final ones, into the model for the task's passes."""
        self.task.prepare()
        self.put(values)

    def set_mode(self, *, training: bool) -> None:
        for module, was_training in self.training.modes:
            # In evaluation mode on a CPU, bitsandbytes repacks such a layer's weight for good.
            module.training = was_training and (training or type(module).__name__ == "Linear4bit")

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.interrupted = True
            raise

    def call(self, *args: Any, model: Any = None, **kwargs: Any) -> torch.Tensor:
        self.recorder.beat()
        args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(self.device, copy=True))
        autocast = self.training.batches.autocast
        with self.in_pass(), torch.autocast(self.device.type, autocast, enabled=autocast is not None):
            found = call(self.parameters.model if model is None else model, self.classifier, args, kwargs)
        self.outputs = found._replace(logits=None)
        return found.logits

    def restore_randomness(self, batch: Batch) -> None:
        """With the generator as it was, dropout draws the masks that it drew in training."""
        if batch.random_state:
            torch.set_rng_state(batch.random_state[0])
            if batch.random_state[1] is not None:
                torch.cuda.set_rng_state(batch.random_state[1], self.device)

    def _add_noise(self, embedding: torch.nn.Module, _args: object, output: torch.Tensor) -> torch.Tensor:
        """NEFTune. A Trainer has taken its own away by now."""
        size = (self.setting("noise") or 0) / math.sqrt(output.shape[1] * output.shape[2])
        return output + torch.zeros_like(output).uniform_(-size, size) if embedding.training else output

    def logits(self, batch: Batch, **options: Any) -> torch.Tensor:
        self.restore_randomness(batch)
        # Flags such as `skip_logits` or `fused_lm_head` select a fused loss as well.
        kwargs = {k: v for k, v in batch.kwargs.items() if k not in _LOSS_INPUTS and v is not True}
        with ExitStack() as hooks:
            if self.setting("noise"):
                embedding = self.parameters.model.get_input_embeddings()
                hooks.callback(embedding.register_forward_hook(self._add_noise).remove)
            return self.call(*batch.args, **kwargs | options)

    def logits_at(self, batch: Batch, places: torch.Tensor) -> torch.Tensor:
        return self.head.logits_at(partial(self.logits, batch), places).cpu()

    def summed(
        self, batch: Batch, weights: tuple[float, float] | None = None, task: Task | None = None
    ) -> tuple[float, float]:
        """The task's loss and its penalty. With weights, their gradient is left on the parameters."""
        task = task or self.task
        with torch.set_grad_enabled(weights is not None):
            total, loss = task.summed(batch)
            penalty, self.outputs = task.penalty(batch), Outputs(None)
            if weights is not None:
                # Reentrant checkpointing refuses torch.autograd.grad.
                with self.in_pass():
                    (loss * weights[0] + (0 if penalty is None else penalty * weights[1])).backward()
        return total, 0.0 if penalty is None else float(penalty.detach())

    def total(self, sums: list[tuple[float, float]], weights: list[float]) -> float:
        """Over all ranks."""
        share = 1 / (max(len(sums), 1) * self.job.world_size)
        terms = zip(weights, sums, strict=True)
        return self.peers.total(sum(weight * value + share * penalty for weight, (value, penalty) in terms))

    def loss(self, batches: list[Batch], weights: list[float], task: Task | None = None) -> float:
        """By forward passes alone."""
        return self.total([self.summed(batch, task=task) for batch in batches], weights)
