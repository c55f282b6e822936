"""For a loop that computes its own cross-entropy: the targets, and any head that it calls by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from ..blame import own_work
from ..encoding import IGNORED
from ..patching import Undo
from ..subject.architecture import Architecture
from ..subject.batch import Batch
from ..subject.cross_entropy import Chunk, targets_from_gradient, watch_cross_entropy
from ..tensors import copied, tensors_in


class OwnLoss:
    def __init__(
        self, architecture: Architecture, is_in_backward: Callable[[], bool], *, has_its_head: bool = False
    ) -> None:
        """`has_its_head` is for a model that gives logits when it is called whole, as the loop does not."""
        self._has_its_head = has_its_head
        self._architecture = architecture
        self._is_in_backward = is_in_backward
        self._batch: Batch | None = None
        self._targets: list[torch.Tensor] = []
        self._stop_watching: Undo | None = None
        self._output: torch.Tensor | None = None
        self._heads: dict[int, torch.nn.Module] = {}
        """The modules that were called on the model's output, by the width of their own."""
        self._stop_looking_for_heads: Undo | None = None

    def close(self) -> None:
        self.end_batch()
        if self._stop_watching:
            self._stop_watching()

    def begin_batch(self, batch: Batch) -> None:
        self.end_batch()
        if batch.is_labelled:
            return
        self._batch = batch
        if self._stop_watching is None:
            self._stop_watching = watch_cross_entropy(self._note_chunk)

    def end_batch(self) -> None:
        if self._batch is not None and self._targets:
            self._architecture.take_targets(self._batch, self._targets)
        self._batch = None
        self._targets = []
        self._output = None
        if self._stop_looking_for_heads:
            self._stop_looking_for_heads()
            self._stop_looking_for_heads = None

    def note_call_without_gradients(self) -> None:
        """Once the batch has had its loss, any further one is of that call, as in validation."""
        if self._batch is not None and (self._targets or self._batch.used):
            self.end_batch()

    def note_output(self, output: Any) -> None:
        floats = (tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.dim() > 1)
        first = next(floats, None)
        if self._batch is None or first is None:
            return
        if first.requires_grad and self._may_be_logits(first, self._batch):
            first.register_hook(partial(self._note_gradient, self._batch, self._targets))
        # Until a first loss has been seen, the head may be outside the model.
        if self._architecture.classes is None and not self._has_its_head:
            self._output = first
            self._stop_looking_for_heads = register_module_forward_hook(self._note_call).remove

    def _may_be_logits(self, output: torch.Tensor, batch: Batch) -> bool:
        job = self._architecture.job
        is_cross_entropy = job.task == "sft" and job.head == "causal"
        return (
            is_cross_entropy and output.shape[:-1] == batch.ids.shape and output.shape[-1] > batch.ids.max()
        )

    @own_work
    def _note_gradient(self, batch: Batch, chunks: list[torch.Tensor], gradient: torch.Tensor | None) -> None:
        """A loop may write the cross-entropy out, or give it only some positions."""
        self._architecture.take_targets(batch, chunks)
        if not batch.is_labelled and gradient is not None:
            batch.aligned = targets_from_gradient(gradient)

    @own_work
    def _note_weights(
        self, batch: Batch, chunks: list[torch.Tensor], at: int, weights: torch.Tensor | None
    ) -> None:
        """A loop may mask the loss of each position. Then a position without a gradient is not learnt."""
        if weights is None:
            return
        chunks[at] = chunks[at].masked_fill(weights.reshape(-1).cpu() == 0, IGNORED)
        self._architecture.take_targets(batch, chunks)

    @own_work
    def _note_call(self, module: torch.nn.Module, args: tuple[Any, ...], result: Any) -> None:
        if torch.compiler.is_compiling():
            return
        given = args[0] if len(args) == 1 else None
        if self._output is None or not (isinstance(given, torch.Tensor) and isinstance(result, torch.Tensor)):
            return
        width = self._output.shape[-1]
        if not (given.numel() and given.shape[-1:] == (width,) and result.dim() == given.dim()):
            return
        first = given.detach().reshape(-1, width)[0]
        if (self._output.detach().reshape(-1, width).to(first) == first).all(dim=1).any():
            self._heads[result.shape[-1]] = module

    @own_work
    def _note_chunk(self, chunk: Chunk) -> None:
        # Checkpointing computes a chunk's loss again in the backward pass.
        if self._batch is None or self._is_in_backward():
            return
        self._targets.append(copied(chunk.targets))
        architecture = self._architecture
        # Other losses have no gradient at all for a pair or a token that they are content with.
        if chunk.losses.dim() and chunk.losses.requires_grad and architecture.job.task in ("sft", "custom"):
            at = len(self._targets) - 1
            chunk.losses.register_hook(partial(self._note_weights, self._batch, self._targets, at))
        if architecture.classes is None:
            architecture.classes = chunk.logits.shape[1]
            if self._output is not None and self._output.shape[-1] != architecture.classes:
                architecture.outer_head = self._heads.get(architecture.classes)
