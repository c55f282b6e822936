"""Records each micro-batch that the model is trained on, and each loss that a backward pass starts from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from ..blame import own_work
from ..job import Job
from ..patching import Undo, wrap
from ..subject.architecture import Architecture
from ..subject.batch import Batch, Call
from ..subject.finding import Found, Search, architecture_of, unwrapped
from ..tensors import copied, tensors_in
from ..trainers import Statement
from .calls import watch_calls
from .own_loss import OwnLoss
from .precision import Precision


@dataclass
class Window:
    """All that happened since the last optimizer step."""

    batches: list[Batch] = field(default_factory=list)
    backward_losses: list[float] = field(default_factory=list)
    differentiated_losses: list[float] = field(default_factory=list)
    """Those that were given to `torch.autograd.grad`. They count where there was no backward pass."""
    calls_without_gradients: list[Batch] = field(default_factory=list)


class _Candidate(NamedTuple):
    """A call without token ids, which is the model's if a backward pass follows it."""

    found: Found
    batch: Batch
    loss: OwnLoss


def _random_state(device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
    return torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None


@own_work
def _note_learnt(batch: Batch, gradient: torch.Tensor | None) -> None:
    """Takes the gradient of logits (B, U, V) for the last positions, or of log-probabilities (B, T - 1)."""
    if gradient is None:
        return
    lacking = batch.ids.shape[1] - gradient.shape[1]
    if gradient.dim() == 3:
        is_learnt = (gradient.amax(dim=2) > 0) | (gradient.amin(dim=2) < 0)
        batch.learnt = torch.nn.functional.pad(is_learnt.cpu(), (lacking, 0))
    else:
        batch.learnt = torch.nn.functional.pad((gradient != 0).cpu(), (0, lacking))


def _watch_what_is_learnt(batch: Batch, output: Any) -> None:
    rows, tokens = batch.ids.shape
    for tensor in tensors_in(output):
        is_logits = tensor.dim() == 3 and len(tensor) == rows and tensor.shape[1] <= tokens
        if tensor.requires_grad and (is_logits or tensor.shape == (rows, tokens - 1)):
            tensor.register_hook(partial(_note_learnt, batch))
            return


class Batches:
    def __init__(
        self,
        job: Job,
        statement: Statement,
        *,
        on_model: Callable[[Architecture, list[torch.nn.Module]], None],
        on_batch: Callable[[], None],
        on_loss: Callable[[float], None],
    ) -> None:
        """`on_model` is also given the modules around the model."""
        self.architecture: Architecture | None = None
        self.precision = Precision()
        self.window = Window()
        self.scale = 1.0
        """What an fp16 scaler multiplies the loss by."""
        self._job = job
        self._statement = statement
        self._on_model = on_model
        self._on_batch = on_batch
        self._on_loss = on_loss
        self._own_loss: OwnLoss | None = None
        self._open: list[Batch | None] = []
        """Those of the calls that are under way. A trainer may enter the model twice for one batch."""
        self._candidate: _Candidate | None = None
        self._optimized: set[int] = set()
        """The ids of the tensors in any optimizer that was made before the model was found."""
        self._is_differentiating = False
        self._takes_tokens = True
        self._backward_depth = 0
        self._search = Search(self._on_found, self._note_candidate)
        self._undo: list[Undo] = [
            self._search.end,
            wrap(torch.autograd, "backward", self._backward),
            wrap(torch.autograd, "grad", self._differentiate),
        ]

    def close(self) -> None:
        self._drop_candidate()
        for undo in reversed(self._undo):
            undo()

    def expect_model_of(self, optimizer: torch.optim.Optimizer) -> None:
        if self.architecture is None:
            groups = getattr(optimizer, "param_groups", ())
            optimized = {id(tensor) for group in groups for tensor in group["params"]}
            self._optimized |= optimized
            self._search.expect_model_with(optimized)

    def is_in_backward(self) -> bool:
        return bool(self._backward_depth)

    def take_window(self) -> Window:
        if self._own_loss:
            self._own_loss.end_batch()
        window = self.window
        window.batches = [batch for batch in window.batches if batch.used]
        window.backward_losses = window.backward_losses or window.differentiated_losses
        self.window = Window()
        return window

    def batch_of(self, architecture: Architecture, call: Call) -> Batch:
        """Reads a call, with the labels that the trainer has if the call has none."""
        batch = architecture.batch_of(call)
        if not batch.is_labelled and self._statement.labels_of:
            labels = self._statement.labels_of(batch)
            if labels is not None:
                architecture.take_announced_labels(batch, labels)
        return batch

    @own_work
    def _on_found(self, found: Found) -> None:
        self._drop_candidate()
        called = unwrapped(found.called)
        model = self._search.whole_of(called) if self._job.head == "causal" else called
        self.architecture = architecture_of(model, self._job)
        around = [*self._search.wrappers, found.called]
        has_its_head = model is not called and self.architecture.head is not None
        self._own_loss = OwnLoss(self.architecture, self.is_in_backward, has_its_head=has_its_head)
        self._undo += [self._own_loss.close, watch_calls(found, self._before_forward, self._after_forward)]
        # After a forward pass with no backward one, DDP would take the probe's gradients for those it awaits.
        for module in {module for outer in around for module in outer.modules()}:
            if hasattr(type(module), "_remove_autograd_hooks"):
                self._undo.append(module._remove_autograd_hooks)
        self._undo.append(self.precision.watch(self.architecture, found.device))
        self._on_model(self.architecture, around)

    def _is_optimized(self, candidate: _Candidate) -> bool:
        """A library may try a kernel on a module of its own before training."""
        return any(id(tensor) in self._optimized for tensor in candidate.found.called.parameters())

    def _drop_candidate(self) -> None:
        if self._candidate is not None:
            self._candidate.loss.close()
            self._candidate = None

    @own_work
    def _note_candidate(self, found: Found, call: Call) -> None:
        """Keeps the first call, in case the model turns out to take no tokens."""
        if self._candidate is not None and self._is_optimized(self._candidate):
            return
        self._drop_candidate()
        if not self._optimized:
            return
        architecture = architecture_of(unwrapped(found.called), self._job)
        batch = self.batch_of(architecture, call)
        batch.random_state = _random_state(found.device)
        self.precision.note_autocast(found.device)
        self._candidate = _Candidate(found, batch, OwnLoss(architecture, self.is_in_backward))
        self._candidate.loss.begin_batch(batch)

    def _settle_for(self, candidate: _Candidate) -> None:
        self._takes_tokens = False
        self._search.end()
        self._on_found(candidate.found)
        candidate.batch.used = True
        self.window.batches.append(candidate.batch)
        self._on_batch()

    @own_work
    def _before_forward(self, call: Call) -> None:
        assert self.architecture and self._own_loss
        if not torch.is_grad_enabled():
            self._own_loss.note_call_without_gradients()
            self._open.append(None)
            if self._job.task == "kto":  # Its estimate of the KL divergence is made on them.
                self.window.calls_without_gradients.append(self.architecture.batch_of(call))
            return
        batch = self.batch_of(self.architecture, call)
        batch.calls_without_gradients = self.window.calls_without_gradients
        inputs = self._statement.inputs.items()
        batch.trainers_inputs = {name: copied(value) for name, value in inputs if torch.is_tensor(value)}
        if self._takes_tokens and not batch.ids.numel():
            self._open.append(None)
            return
        # Of two calls, one within the other, the inner one is the model's.
        self._open = [*[None] * len(self._open), batch]
        batch.random_state = _random_state(self.precision.device)
        self._own_loss.begin_batch(batch)
        self.window.batches.append(batch)
        self._on_batch()

    @own_work
    def _after_forward(self, output: Any) -> None:
        assert self.architecture and self._own_loss
        batch = self._open.pop() if self._open else None
        if batch is None:
            return

        def mark_used(_gradient: torch.Tensor) -> None:
            batch.used = True

        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(mark_used)
        if self._job.rewards:
            _watch_what_is_learnt(batch, output)
        self._own_loss.note_output(output)
        loss = self.architecture.loss_in(output)
        if loss is not None:
            batch.loss = float(loss.detach())
            self._on_loss(batch.loss)

    def _differentiate(self, grad: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Within a pass, a fused loss or a checkpoint is at work.
        is_inside = self._open or self._backward_depth or self._is_differentiating
        if is_inside or torch.compiler.is_compiling() or type(outputs) is not torch.Tensor or outputs.dim():
            return grad(outputs, *args, **kwargs)
        self.window.differentiated_losses.append(float(outputs.detach()) / self.scale)
        self._is_differentiating = True
        try:
            return grad(outputs, *args, **kwargs)
        finally:
            self._is_differentiating = False

    def _backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._candidate and self._is_optimized(self._candidate):
            self._settle_for(self._candidate)
        # Reentrant checkpointing calls backward again from inside backward.
        if not self._backward_depth and self.architecture:
            for tensor in tensors_in(tensors):
                if tensor.numel() == 1:
                    self.window.backward_losses.append(float(tensor.detach()) / self.scale)
                    self._on_loss(self.window.backward_losses[-1])
        self._backward_depth += 1
        try:
            return backward(tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
