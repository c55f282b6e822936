"""How a model is called, and what its parts are. This class describes any torch module."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..job import Job
from ..layouts import Layout, shape_of
from ..patching import Undo
from ..tensors import copied, tensors_in
from ..weight_files import Stored
from .batch import Batch, Call
from .cross_entropy import Arrangement, Chunk, arrangements, watch_cross_entropy
from .images import Images
from .model_files import ModelFiles
from .names import canonical_name
from .roles import has_role

_NO_LOGITS = (
    "The model returns no logits, and what turns its output into those of the loss was not seen. "
    "Return them, or call the head as a module on the model's output."
)


class Outputs(NamedTuple):
    logits: torch.Tensor
    """(B, U, C) for rows, positions and classes. Of a reward model, its scores before they are pooled."""
    values: torch.Tensor | None = None
    """(B, T), of a value head."""
    router_logits: Any = None
    auxiliary_loss: Any = None


class Reference(NamedTuple):
    """What the reference is to build from the model's files."""

    model_class: str | None = None
    """None for the causal model of the files' family."""
    remote: bool = False
    """Whether that class comes with the files."""
    config: Mapping[str, Any] = {}  # It is never changed.
    """Settings of the model that the case has changed."""
    is_causal: bool = True
    """Whether it scores the next token over its vocabulary."""


def _is_integer_matrix(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and not tensor.is_floating_point() and not tensor.is_complex()


def _is_mask(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _counts_up(tensor: torch.Tensor) -> bool:
    """Position ids go up by one, or back to 0 for the next packed row."""
    later = tensor[:, 1:]
    return bool((tensor[:, 0] == 0).all() and ((later == tensor[:, :-1] + 1) | (later == 0)).all())


def _is_time_first(batch: Batch) -> bool:
    """Tells whether most targets are the token below them, and neither the one beside nor their own."""
    ids = batch.ids
    targets = batch.aligned
    if targets is None or targets.shape != ids.shape:
        return False
    count = int((targets[:-1] != IGNORED).sum())
    below = int((targets[:-1] == ids[1:]).sum())
    beside = int((targets[:, :-1] == ids[:, 1:]).sum())
    in_place = int((targets == ids).sum())
    return max(beside, in_place) < count / 2 < below


def _in_order(model: torch.nn.Module, call: Call) -> list[torch.Tensor]:
    """Returns the call's tensors in the order in which the model declares its arguments."""
    declared = list(inspect.signature(model.forward).parameters)
    keys = sorted(call.kwargs, key=lambda key: declared.index(key) if key in declared else len(declared))
    return list(tensors_in([call.args, [call.kwargs[key] for key in keys]]))


def token_ids(model: torch.nn.Module, call: Call) -> torch.Tensor | None:
    """Returns the first integer matrix among the arguments that is neither a mask, positions nor labels."""
    for arguments in (call.kwargs, *call.args):
        named = arguments.get("input_ids") if isinstance(arguments, Mapping) else None
        if isinstance(named, torch.Tensor) and _is_integer_matrix(named):
            return named
    if "inputs_embeds" in call.kwargs:
        return None
    for tensor in filter(_is_integer_matrix, _in_order(model, call)):
        if tensor.numel() and tensor.min() >= 0 and not _is_mask(tensor) and not _counts_up(tensor):
            return tensor
    return None


def as_rows(logits: torch.Tensor, rows: int) -> torch.Tensor:
    """From (B, C) or (B * U, C) to (B, U, C)."""
    return logits.unflatten(0, (rows, -1)) if logits.dim() == 2 else logits


class Architecture:
    has_known_names = False
    """Whether its tensors have names by which the model's files can be searched."""
    experts_per_token: int | None = None
    layer_kinds: Sequence[Any] = ()
    """For each layer, what its config says sets it apart."""

    def __init__(self, model: torch.nn.Module, job: Job) -> None:
        self.model = model
        self.job = job
        self.classes: int | None = None
        """How many the loop's own cross-entropy has."""
        self.outer_head: torch.nn.Module | None = None
        """What the loop itself calls on the model's output, to get logits."""
        self._along_positions = False

    @staticmethod
    def is_model(module: torch.nn.Module) -> bool:
        """Tells whether the module is one of this library's models."""
        return False

    # What a call means.

    def batch_of(self, call: Call) -> Batch:
        """Returns a copy of the call on the CPU, with what its arguments are."""
        return self.read_call(call.changed(copied))

    def read_call(self, call: Call) -> Batch:
        ids = token_ids(self.model, call)
        if ids is None:
            rows = next((len(tensor) for tensor in call.tensors() if tensor.dim()), 1)
            return Batch(call, torch.zeros(rows, 0, dtype=torch.long))
        batch = Batch(call, ids)
        self._name_arguments(batch)
        return batch

    def _name_arguments(self, batch: Batch) -> None:
        beside = [
            tensor
            for tensor in batch.call.tensors()
            if tensor is not batch.ids and tensor.shape == batch.ids.shape
        ]
        # A mask of the loss hides the start of every row, and one of the padding may be true where it hides.
        masks = (tensor for tensor in beside if _is_mask(tensor) and (tensor != 0).all(dim=1).any())
        batch.mask = next(masks, None)
        batch.positions = next(
            (tensor for tensor in beside if _counts_up(tensor) and not _is_mask(tensor)), None
        )
        if self.job.head == "seq2seq":
            later = Call(
                tuple(tensor for tensor in _in_order(self.model, batch.call) if tensor is not batch.ids), {}
            )
            batch.decoder_ids = token_ids(self.model, later)

    def take_announced_labels(self, batch: Batch, labels: torch.Tensor) -> None:
        """Takes labels that a trainer was handed, and that the model was not."""
        if self.job.head == "causal" and labels.shape == batch.ids.shape:
            batch.labels = labels
        elif self.job.head != "causal" and not labels.is_floating_point() and len(labels) == len(batch.ids):
            batch.aligned = labels.reshape(len(labels), -1)

    def _lengths(self, batch: Batch, sizes: list[int]) -> set[int]:
        tokens = batch.ids.shape[1]
        if self.job.head == "causal":
            return {tokens, tokens - 1}
        if self.job.head == "seq2seq":
            return {sum(sizes) // len(batch.ids)}
        return {1, tokens}

    def take_targets(self, batch: Batch, chunks: list[torch.Tensor]) -> None:
        """Takes the targets of the loop's own cross-entropy, from each of its calls."""
        rows, tokens = batch.ids.shape
        sizes = [len(chunk) for chunk in chunks]
        ways = list(arrangements(sizes, rows, self._lengths(batch, sizes)))
        if not ways:
            return

        def next_tokens_among(way: Arrangement) -> int:
            if self.job.head != "causal":
                return 0
            return int((way.join(chunks, rows)[:, : tokens - 1] == batch.ids[:, 1:]).sum())

        best = max(ways, key=next_tokens_among)
        self._along_positions |= best.along_positions
        batch.aligned = best.join(chunks, rows)
        if self.job.head == "causal":
            lacking = tokens - batch.aligned.shape[1]
            batch.aligned = torch.nn.functional.pad(batch.aligned, (0, lacking), value=IGNORED)

    def ensure_rows_first(self, batches: list[Batch]) -> None:
        is_open = self.job.head == "causal" and not self.takes_any_text
        if is_open and all(map(_is_time_first, batches)):
            raise NotUnderstoodError(
                "The model is given tokens as (positions, rows), and only (rows, positions) is read as text. "
                "Transpose them inside the model, or waive the check."
            )

    def named_inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns a micro-batch's tensors, with the usual names for those whose meaning is known."""
        named = {"input_ids": batch.ids, "attention_mask": batch.mask, "labels": batch.labels}
        if batch.mask is None:
            named["attention_mask"] = torch.ones_like(batch.ids)
        if batch.labels is None and batch.aligned is not None:
            named["labels"] = batch.aligned
            if self.job.head == "causal":
                named["labels"] = torch.nn.functional.pad(batch.aligned[:, :-1], (1, 0), value=IGNORED)
            elif self.job.head == "sequence-classification":
                named["labels"] = batch.aligned[:, 0]
        every = batch.trainers_inputs | batch.call.kwargs | named
        return {name: value for name, value in every.items() if isinstance(value, torch.Tensor)}

    def has_other_media(self, batch: Batch) -> bool:
        """Tells whether the call has sound or the like. Where names say nothing, any floats may be."""
        return any(tensor.is_floating_point() for tensor in batch.call.tensors())

    def shows_images(self, batch: Batch) -> bool:
        """Tells whether the call has an image that its text can see."""
        return self.has_other_media(batch)

    @property
    def images(self) -> Images | None:
        """The model's processor, if it has one for images."""
        return None

    def image_places(self, batch: Batch) -> torch.Tensor:
        """Returns (B, T): the tokens whose places an image's features take, hidden ones too."""
        return torch.zeros_like(batch.ids, dtype=torch.bool)

    def watch_positions(self, note: Callable[[torch.Tensor], None]) -> list[Undo]:
        """Has `note` called with the positions that the language model's layers get."""
        return []

    def loss_in(self, output: Any) -> torch.Tensor | None:
        loss = output.get("loss") if isinstance(output, Mapping) else None
        return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None

    # Calling it again.

    @property
    def takes_any_text(self) -> bool:
        """Whether it is known how to call it on text of any length, and for its logits alone."""
        return False

    def ensure_planned_head(self) -> None:
        """Raises NotUnderstoodError if the model is seen to predict something else than the case plans."""

    def call_for_logits(self, batch: Batch, *, router_logits: bool = False) -> Call:
        return batch.call

    def sample(self, like: Batch, ids: torch.Tensor, mask: torch.Tensor) -> Batch:
        """Returns a batch of other tokens, in a call of the same form as a recorded one."""
        if not like.ids.numel():
            raise NotUnderstoodError("The model is given no token ids, so it cannot be run on other text.")

        def counterpart(tensor: torch.Tensor) -> torch.Tensor:
            if like.mask is not None and tensor is like.mask:
                return mask.to(tensor.dtype)
            if tensor is like.positions:
                return torch.arange(ids.shape[1]).expand_as(ids)
            if tensor is like.ids:
                return ids
            if tensor.shape == like.ids.shape and not _is_mask(tensor):
                return ids.to(tensor.dtype, copy=True)  # Its targets, which play no part in the logits.
            raise NotUnderstoodError(
                f"The model takes a tensor of shape {list(tensor.shape)} whose meaning is not known, "
                "so it cannot be run on other text."
            )

        return Batch(like.call.changed(counterpart), ids, mask, random_state=like.random_state)

    def _returned_logits(self, output: Any, batch: Batch) -> torch.Tensor | None:
        rows, tokens = batch.ids.shape
        candidates = [
            tensor
            for tensor in tensors_in(output)
            if tensor.is_floating_point() and tensor.dim() in (2, 3) and len(tensor) % rows == 0
            if self.classes in (None, tensor.shape[-1])
        ]
        if not candidates:
            return None
        is_in_chunks = all(chunk.dim() == 3 for chunk in candidates) and (
            sum(chunk.shape[1] for chunk in candidates) == tokens
        )
        return torch.cat(candidates, dim=1) if is_in_chunks else as_rows(candidates[0], rows)

    def _logits_of_its_own_loss(self, chunks: list[Chunk], batch: Batch) -> torch.Tensor:
        rows = len(batch.ids)
        sizes = [len(chunk.targets) for chunk in chunks]
        ways = list(arrangements(sizes, rows, self._lengths(batch, sizes)))
        if not ways:
            raise NotUnderstoodError(_NO_LOGITS)
        way = next((way for way in ways if way.along_positions == self._along_positions), ways[0])
        return way.join([chunk.logits for chunk in chunks], rows)

    def through_outer_head(self, output: Any, batch: Batch) -> torch.Tensor | None:
        if self.outer_head is None:
            return None
        hidden = next(tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.dim())
        return as_rows(self.outer_head(hidden), len(batch.ids))

    def run(self, call: Call, batch: Batch, model: torch.nn.Module | None = None) -> Outputs:
        """Calls the model. Its logits are those that it returns, or else those that its loss is given."""
        chunks: list[Chunk] = []
        stop_watching = watch_cross_entropy(chunks.append)
        try:
            output = (model or self.model)(*call.args, **call.kwargs)
        finally:
            stop_watching()
        logits = self.through_outer_head(output, batch)
        if logits is None:
            logits = self._returned_logits(output, batch)
        if logits is None:
            logits = self._logits_of_its_own_loss(chunks, batch)
        return Outputs(logits)

    # Its parts.

    @property
    def body(self) -> torch.nn.Module:
        """The model within any wrapper of an adapter or a trainer."""
        return self.model

    @property
    def language_model(self) -> torch.nn.Module:
        """The module that holds the largest list of layers which text passes through."""
        return self.body.get_submodule(next(iter(stacks_of(self.body))).rpartition(".")[0])

    @property
    def embedding(self) -> torch.nn.Module | None:
        tables = [module for module in self.model.modules() if isinstance(module, torch.nn.Embedding)]
        return next(iter(tables), None)

    @property
    def head(self) -> torch.nn.Module | None:
        """The layer that gives a score for each token of the vocabulary, if it is known."""
        return None

    def token_embeddings(self) -> list[torch.nn.Module]:
        """Returns the embedding, and any other module that looks tokens up, as a decoder's does."""
        if self.embedding is None:
            return []
        shape = shape_of(self.embedding.weight)
        tables = (module for module in self.model.modules() if isinstance(module, torch.nn.Embedding))
        return list(
            dict.fromkeys([self.embedding, *(table for table in tables if shape_of(table.weight) == shape)])
        )

    def is_moved_by_left_padding(self, batch: Batch) -> bool:
        """With a table of positions and no position ids, padding counts as text."""
        return batch.positions is None and self._has_position_table

    @cached_property
    def _has_position_table(self) -> bool:
        tables = sum(isinstance(module, torch.nn.Embedding) for module in self.model.modules())
        return tables > len(self.token_embeddings())

    def auxiliary_loss_weight(self, stated: float | None, batches: list[Batch]) -> float:
        """Returns the weight of the routers' loss in training on those batches."""
        return 0.0

    def padding_token(self) -> int | None:
        return None

    def logit_transforms(self) -> list[Any]:
        """Returns the functions that the model may apply to its head's output."""
        return []

    def uses_checkpointing(self) -> bool:
        return any(
            getattr(module, "gradient_checkpointing", False) is True or "Checkpoint" in type(module).__name__
            for module in self.model.modules()
        )

    def is_linear(self, module: torch.nn.Module) -> bool:
        return isinstance(module, torch.nn.Linear)

    def predicts_next_tokens(self) -> bool:
        return self.job.head == "causal"

    @property
    def reads_from_the_left(self) -> bool:
        """Whether no token can see a later one, though the head is not a causal model's."""
        return False

    # Its files.

    def stored_vocabulary(self, files: ModelFiles) -> list[int]:
        """Returns how many rows the embedding has in the files, if that is known."""
        size = files.config.get("vocab_size")
        return [size] if size else []

    def open_files(self, files: ModelFiles) -> None:
        """Tells the files whatever they need to find this model's tensors."""

    def stored(self, files: ModelFiles, name: str, tensor: torch.Tensor, layout: Layout) -> Stored | None:
        """Returns a tensor's counterpart in the model's files. Its name says nothing, and its values do."""
        part, offset = layout.part(tensor)
        if offset is None or tensor.is_meta or not (self.job.given_model and tensor.is_floating_point()):
            return None
        return files.find_by_value(tuple(shape_of(tensor)), part, offset)

    def reference(self) -> Reference:
        return Reference(is_causal=self.job.head == "causal")


def stacks_of(model: torch.nn.Module, *, for_images: bool = False) -> dict[str, Any]:
    """Returns each outermost list of layers for text, or for images, by its name, the largest first."""
    stacks: dict[str, Any] = {}
    for wrapped_name, module in model.named_modules():
        name = canonical_name(wrapped_name)
        if not (isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) and len(module)):
            continue
        is_wanted = has_role(name, "image-tower") if for_images else not has_role(name, "tower")
        if not is_wanted or has_role(name, "expert") or has_role(name, "adapter-internal"):
            continue
        if not any(name.startswith(f"{outer}.") for outer in stacks):
            stacks[name] = module
    return dict(sorted(stacks.items(), key=lambda entry: -len(list(entry[1].modules()))))
