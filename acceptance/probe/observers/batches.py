"""Finds the model, and records each micro-batch that it is trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..blame import own_work
from ..encoding import IGNORED
from ..patching import Undo, before, wrap
from ..tensors import map_tensors, tensors_in
from .labels import announced, widened


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def token_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    ids = kwargs.get("input_ids", args[0] if args else None)
    return ids if isinstance(ids, torch.Tensor) and ids.dim() == 2 and not ids.is_floating_point() else None


def find_model(on_found: Callable[[Any, torch.Tensor], None]) -> Undo:
    """The first trainable module to be called with token ids, just before that call."""
    found = False

    def search(call: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal found
        ids = token_ids(args, kwargs) if not found and torch.is_grad_enabled() else None
        if ids is not None and any(parameter.requires_grad for parameter in module.parameters()):
            found = True
            end_search()
            on_found(module, ids)
        return call(module, *args, **kwargs)

    # torch's global pre-hook is not shown keyword arguments, so the first call is caught this way.
    end_search = wrap(torch.nn.Module, "__call__", search)
    return end_search


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP and torch.compile."""
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel) or any(
            kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__
        ):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


@dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: tuple[torch.Tensor, torch.Tensor | None] | None
    labels: torch.Tensor | None = None
    """Beside `ids`, as transformers takes them."""
    shifted: torch.Tensor | None = None
    """Beside the logits, where the trainer shifts them itself."""
    positions: torch.Tensor | None = None
    borders: list[tuple[int, int] | None] = field(default_factory=list)
    """For each sequence that is found to be packed: up to where it is the first row, and from where not."""
    pairs: list[tuple[int, int]] = field(default_factory=list)
    """Where they are found in the data: each chosen sequence, with its rejected one."""
    loss: float | None = None
    used: bool = False

    @property
    def targets(self) -> torch.Tensor:
        if self.shifted is not None:
            return self.shifted
        if self.labels is None:
            raise LookupError("no labels were seen: pass them to the model, or use F.cross_entropy")
        return torch.nn.functional.pad(self.labels[:, 1:], (0, 1), value=IGNORED)

    def drop_inputs(self) -> None:
        """Keeps only what names and labels the rows."""
        self.args, self.kwargs, self.random_state = (), {}, None


def batch_of(ids: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    args, kwargs = map_tensors((args, kwargs), _copy)
    mask, positions = (
        value if isinstance(value := kwargs.get(key), torch.Tensor) and value.shape == ids.shape else None
        for key in ("attention_mask", "position_ids")
    )
    ids = _copy(ids)
    labels = widened(kwargs.get("labels"), ids, kwargs.get("logits_to_keep"))
    return Batch(ids, mask, args, kwargs, None, labels, kwargs.get("shift_labels"), positions)


@dataclass
class Window:
    """All that happened since the last optimizer step."""

    batches: list[Batch] = field(default_factory=list)
    backward_losses: list[float] = field(default_factory=list)


class Batches:
    def __init__(
        self, on_model: Callable[[Any], None], on_batch: Callable[[], None], on_loss: Callable[[float], None]
    ) -> None:
        self.model: torch.nn.Module = None
        self.device = torch.device("cpu")
        self.autocast: torch.dtype | None = None
        self.activations: torch.dtype | None = None
        self.window = Window()
        self.seen: list[Batch] = []
        self.scale = 1.0
        self.announced: Any = None
        """A Trainer's inputs."""
        self._on_model, self._on_batch, self._on_loss = on_model, on_batch, on_loss
        self._current: Batch | None = None
        self._backward_depth = 0
        self._watching_targets = False
        self._end_search = find_model(self._on_found)
        self._undo: list[Undo] = [wrap(torch.autograd, "backward", self._backward)]

    def close(self) -> None:
        if self.model is None:
            self._end_search()
        for undo in reversed(self._undo):
            undo()

    def take_window(self) -> Window:
        window, self.window = self.window, Window()
        window.batches = [batch for batch in window.batches if batch.used]
        return window

    def _on_found(self, module: torch.nn.Module, ids: torch.Tensor) -> None:
        self.model, self.device = unwrapped(module), ids.device
        self._undo += [
            module.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True).remove,
            module.register_forward_hook(self._after_forward).remove,
        ]
        # After a forward pass with no backward one, DDP would take the probe's gradients for those it awaits.
        self._undo += filter(None, [getattr(module, "_remove_autograd_hooks", None)])
        self._watch_autocast()
        self._on_model(module)

    def _watch_autocast(self) -> None:
        # accelerate enters autocast inside the model's forward, so it shows only further in.
        def note(_module: torch.nn.Module, _args: object, output: Any) -> None:
            # FSDP2 can compute in a lower precision than the weights have, without autocast.
            if isinstance(output, torch.Tensor) and output.dtype in (torch.bfloat16, torch.float16):
                self.activations = output.dtype
            if torch.is_autocast_enabled(self.device.type):
                self.autocast = torch.get_autocast_dtype(self.device.type)
            handle.remove()

        embeddings = (module for module in self.model.modules() if isinstance(module, torch.nn.Embedding))
        handle = next(embeddings, self.model).register_forward_hook(torch.compiler.disable(note))

    @own_work
    def _before_forward(
        self, _module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        ids = token_ids(args, kwargs)
        self._current = None
        if ids is None or not torch.is_grad_enabled():
            return
        batch = batch_of(ids, args, kwargs)
        on_gpu = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        batch.random_state = (torch.get_rng_state(), on_gpu)
        if batch.labels is None and batch.shifted is None:
            batch.labels = announced(self.announced, batch.ids, batch.mask)
            if batch.labels is None and not self._watching_targets:
                self._watching_targets = True
                self._undo.append(before(torch.nn.functional, "cross_entropy", self._note_targets))
        self._current = batch
        self.window.batches.append(batch)
        self._on_batch()

    @own_work
    def _note_targets(self, *args: Any, **kwargs: Any) -> None:
        """For a loop that computes its own loss: the targets of its cross-entropy."""
        batch, target = self._current, args[1] if len(args) > 1 else kwargs["target"]
        if batch and batch.labels is None and batch.shifted is None and not target.is_floating_point():
            rows, length = batch.ids.shape
            if target.numel() in (rows * length, rows * (length - 1)):
                ignored = kwargs.get("ignore_index", IGNORED)
                target = _copy(target).reshape(rows, -1)
                target = target.masked_fill(target == ignored, IGNORED)
                batch.shifted = torch.nn.functional.pad(target, (0, length - target.shape[1]), value=IGNORED)

    @own_work
    def _after_forward(self, _module: torch.nn.Module, _args: object, output: Any) -> None:
        batch = self._current
        if batch is None:
            return

        def mark_used(_gradient: torch.Tensor) -> None:
            batch.used = True

        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(mark_used)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            batch.loss = float(loss.detach())
            self._on_loss(batch.loss)

    def _backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing calls backward again from inside backward.
        if not self._backward_depth and self.model is not None:
            for tensor in tensors_in(tensors):
                if tensor.numel() == 1:
                    self.window.backward_losses.append(float(tensor.detach()) / self.scale)
                    self._on_loss(self.window.backward_losses[-1])
        self._backward_depth += 1
        try:
            return backward(tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
