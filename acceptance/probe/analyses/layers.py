"""Records a few tokens' way through a sample of layers, and back, for the layers launch to compare."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from .. import routing
from ..blame import NotUnderstoodError
from ..layouts import shape_of
from ..naming import matches
from ..reference.deviations import of_link
from ..reference.recording import (
    ENTRY,
    EXIT,
    CannotRebuildError,
    Pass,
    Point,
    Recording,
    Tap,
    Trace,
    hidden_state,
    recording_file,
    tap_layer,
    with_gradient,
)
from ..subject.architecture import stacks_of
from ..subject.names import name_in_files
from ..subject.roles import has_role
from ..tensors import Pairs, Values, spread, tensors_in, whole
from .adapter_map import AdapterMap
from .registry import analysis
from .replayer import Replayer
from .tower import record_tower

_ROWS = 2
_LENGTH = 16
_SAMPLED_TOKENS = 512
_TRAINED_TOKENS = 4
_ALL_UP_TO = 4
_MOST_LAYERS = 8
_STRENGTH = 0.3
_RANDOM = re.compile("drop|jitter")
_EVERYWHERE = "everywhere"


def _sample_of(layers: list[torch.nn.Module], stated_kinds: list[Any]) -> list[int]:
    """Returns the first, the middle and the last, and one of each kind."""
    every = list(range(len(layers)))
    spaced = every if len(layers) <= _ALL_UP_TO else spread(every, 3)
    kinds: dict[Any, int] = {}
    for index in (*spaced, *every):
        children = tuple((name, type(child).__name__) for name, child in layers[index].named_children())
        kinds.setdefault((children, *stated_kinds[index : index + 1]), index)
    return sorted(list(dict.fromkeys([*spaced, *kinds.values()]))[:_MOST_LAYERS])


@contextmanager
def _without_dropout(replayer: Replayer) -> Iterator[None]:
    """The model stays in training mode, since kernels and checkpointing differ outside it."""
    replayer.set_mode(training=True)
    owners: dict[int, Any] = {}
    for module in replayer.subject.model.modules():
        if "Dropout" in type(module).__name__:
            module.training = False
        for owner in (module, vars(module).get("config")):
            if hasattr(owner, "__dict__"):
                owners[id(owner)] = owner
    probabilities = [
        (owner, key, value)
        for owner in owners.values()
        for key, value in vars(owner).items()
        if type(value) is float and value and (_RANDOM.search(key) or "Dropout" in type(owner).__name__)
    ]
    for owner, key, _ in probabilities:
        vars(owner)[key] = 0.0
    try:
        yield
    finally:
        for owner, key, value in probabilities:
            vars(owner)[key] = value


def _observe(trace: Trace, choices: routing.Choices, point: Point, tensor: torch.Tensor) -> torch.Tensor:
    def on_value(value: torch.Tensor) -> torch.Tensor:
        if point not in trace.values:  # Checkpointing comes by again.
            trace.values[point] = whole(value)
            if point == ENTRY:
                choices.clear()
            elif point == EXIT:
                trace.choices = list(choices)
        return value

    def on_gradient(gradient: torch.Tensor) -> torch.Tensor:
        trace.gradients[point] = whole(gradient)
        return gradient

    return Tap.apply(tensor, on_value, on_gradient)


def _note_call(
    trace: Trace, called: list[int], index: int, _layer: torch.nn.Module, _args: object, output: Any
) -> None:
    trace.outputs = len(output) if isinstance(output, tuple) else None
    called.append(index)


def _is_neutral(start: torch.Tensor) -> bool:
    return not start.any() or bool((start == 1).all())


def _ensure_is_the_given_model(replayer: Replayer) -> None:
    """A module of no known library is compared only if it is seen to be made of the model's files."""
    subject = replayer.subject
    outer_head = subject.architecture.outer_head
    if outer_head is not None and any(entry.external for entry in subject.adapter.values()):
        raise CannotRebuildError(
            f"the loop trains a {type(outer_head).__name__} outside the model as its head"
        )
    if subject.architecture.has_known_names:
        return
    weights = [name for name in subject.tensors if subject.trains_weights or name in subject.base]
    found = sum(subject.stored(name) is not None for name in weights)
    if 2 * found < len(weights) or not found:
        raise CannotRebuildError(
            f"only {found} of the trainer's {len(weights)} weights are in the model's files. "
            "If it trains a model of its own, leave 'model' out of 'offers'"
        )
    if not subject.architecture.predicts_next_tokens():
        raise CannotRebuildError("of a module that is no library's, only a causal model can be rebuilt")


class _Recorder:
    def __init__(self, replayer: Replayer, recording: Recording) -> None:
        self._replayer = replayer
        self._recording = recording
        self._architecture = replayer.architecture
        replayer.layout.settle()
        _ensure_is_the_given_model(replayer)
        recording.reference = self._architecture.reference()
        recording.is_whole = not self._architecture.predicts_next_tokens()
        recording.has_known_names = self._architecture.has_known_names
        self._find_layers()
        ends = [end for end in (self._architecture.embedding, self._architecture.head) if end is not None]
        modules = self._architecture.body.named_modules()
        self._ends = tuple(f"{name_in_files(name)}." for name, module in modules if module in ends)
        # An embedding may have rows, as for images, that the head lacks.
        self._vocabularies = [shape_of(end.weight)[0] for end in ends]
        self._choose_tokens()
        self._map = AdapterMap(
            replayer, lambda name: self._layer_of(name) in (None, *recording.layers), self._sampled_rows
        )
        recording.adapter = self._map.adapter
        recording.declined |= {self._layer_of(name): problem for name, problem in self._map.problems.items()}
        recording.dtype = self._dtype()

    def _find_layers(self) -> None:
        """Takes the language model's layers, or for a model that is compared whole, those of every stack."""
        recording = self._recording
        stacks = list(stacks_of(self._architecture.body).items())
        if not stacks:
            raise CannotRebuildError("the model has no list of layers")
        taken = stacks if recording.is_whole else stacks[:1]
        self._names = [f"{name}.{index}" for name, stack in taken for index in range(len(stack))]
        self._layers = [layer for _, stack in taken for layer in stack]
        recording.depth = len(self._layers)
        if recording.is_whole:
            recording.layers = dict(enumerate(self._names))
            return
        sample = _sample_of(self._layers, list(self._architecture.layer_kinds))
        recording.layers = {index: ".".join(self._names[index].split(".")[-2:]) for index in sample}

    def _choose_tokens(self) -> None:
        """Takes this rank's own, but for padding, which has no gradient, and any that the files lack."""
        replayer = self._replayer
        vocabulary = min([*self._vocabularies, *self._architecture.stored_vocabulary(replayer.subject.files)])
        tokens = replayer.snapshots[0].tokens
        is_usual = (tokens != (self._architecture.padding_token() or -1)) & (tokens < vocabulary)
        tokens = tokens[is_usual] if is_usual.any() else torch.arange(1, 9)
        length = _LENGTH
        if not self._architecture.takes_any_text:
            length = min(length, *replayer.peers.gather(replayer.first_batch.ids.shape[1]))
        count = _ROWS * length
        ids = tokens.repeat(-(-count // len(tokens)))[:count].view(_ROWS, length)
        trained = [token for token in replayer.subject.adapters.trained_tokens() if token < vocabulary]
        ids[0, : len(trained[:_TRAINED_TOKENS])] = torch.tensor(trained[:_TRAINED_TOKENS])
        self._sample = self._architecture.sample(replayer.first_batch, ids, torch.ones_like(ids))
        if self._recording.reference.is_causal:
            spaced = torch.linspace(0, vocabulary - 1, _SAMPLED_TOKENS).long()
            used = [torch.tensor(trained, dtype=torch.long), *replayer.peers.gather(ids.flatten())]
            self._recording.vocabulary = torch.cat([spaced, *used]).unique()

    def _dtype(self) -> torch.dtype:
        """Returns the coarsest that the layers compute in. TF32 has the mantissa of fp16."""
        training = self._replayer.training
        adapter = self._map.adapter
        if self._replayer.subject.kernels.present or adapter.quantised or adapter.rounded:
            return torch.bfloat16
        if training.setup.tf32 and training.compute_dtype == torch.float32:
            return torch.float16
        return training.compute_dtype

    def _layer_of(self, module: str) -> int | None:
        places = (index for index, name in enumerate(self._names) if f"{module}.".startswith(f"{name}."))
        return next(places, None)

    def _sampled_rows(self, module: str, tensor: torch.Tensor) -> torch.Tensor:
        """Cuts a tensor of the embedding or the head down to the sampled tokens."""
        vocabulary = self._recording.vocabulary
        axes = [axis for axis, size in enumerate(tensor.shape) if size in self._vocabularies]
        if vocabulary is None or not f"{module}.".startswith(self._ends) or not axes:
            return tensor
        return tensor.index_select(axes[0], vocabulary)

    def _unknown_by_scope(self) -> dict[int | str | None, list[str]]:
        """Returns the tensors that the reference cannot apply, by their layer; None is for the two ends."""
        places = self._map.places
        known = set(self._map.known)
        unsampled = [layer for index, layer in enumerate(self._layers) if index not in self._recording.layers]
        in_unsampled = {id(parameter) for layer in unsampled for parameter in layer.parameters()}
        scopes: dict[int | str | None, list[str]] = defaultdict(list)
        for name, entry in self._replayer.adapter.items():
            if name in known or id(entry.parameter) in in_unsampled or (entry.managed and name not in places):
                continue
            if has_role(name, "outside-the-model"):
                continue
            place = places.get(name, "")
            is_local = self._layer_of(place) is not None or f"{place}.".startswith(self._ends)
            scopes[self._layer_of(place) if is_local else _EVERYWHERE].append(name)
        return scopes

    def _set_unknown_aside(self) -> list[str]:
        """An adapter starts as no change, so tensors of no known kind can go back to their start."""
        replayer = self._replayer
        recording = self._recording
        scopes = self._unknown_by_scope()
        for scope, names in scopes.items():
            if replayer.subject.trains_weights or any(_is_neutral(replayer.initial[name]) for name in names):
                continue
            reason = f"{names[0]} is trained in a way that is not known, and does not start as no change"
            parts = (None, *recording.layers) if isinstance(scope, str) else (scope,)
            recording.declined |= dict.fromkeys(parts, reason)
        return [name for names in scopes.values() for name in names]

    def _strengthened(self) -> Pairs:
        """After a step or two an adapter changes the output by less than 16 bits can show."""
        replayer = self._replayer
        shared = torch.Generator().manual_seed(0)
        loras = {lora.b: lora for loras in self._map.adapter.loras.values() for lora in loras}
        for lora in loras.values():
            a = replayer.final[lora.a].float()
            b = replayer.final[lora.b].float()
            rank = a.shape[-2] // max(lora.packed, 1)
            # In an embedding's adapter it is A that starts at zero.
            name, partner = (lora.a, b) if replayer.adapter[lora.b].waits else (lora.b, a)
            gain = math.sqrt(a.shape[-1] * rank) * lora.scaling * float(partner.std())
            # External tensors may be on one rank only, and must not change what the others draw.
            generator = torch.Generator().manual_seed(1) if replayer.adapter[name].external else shared
            value = replayer.final[name]
            noise = torch.randn(value.shape, generator=generator)
            yield name, (value + _STRENGTH / (gain or math.inf) * noise).to(value.dtype)

    def _note_side_inputs(
        self, _layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        hidden = hidden_state(args, kwargs)
        if any(tensor is not hidden and tensor.grad_fn is not None for tensor in tensors_in((args, kwargs))):
            reason = "layers are handed more of what the model has computed than the hidden state"
            self._recording.declined |= dict.fromkeys(self._recording.layers, reason)

    def _tap(self, held: ExitStack, traces: dict[int, Trace], called: list[int]) -> None:
        recording = self._recording
        choices = held.enter_context(routing.recorded())
        for index, layer in enumerate(self._layers):
            if not recording.is_whole:
                hook = layer.register_forward_pre_hook(self._note_side_inputs, with_kwargs=True, prepend=True)
                held.callback(hook.remove)
            inside = recording.has_known_names and index in recording.layers
            for undo in tap_layer(layer, partial(_observe, traces[index], choices), modules=inside):
                held.callback(undo)
            held.callback(
                layer.register_forward_hook(partial(_note_call, traces[index], called, index)).remove
            )
        for embedding in self._architecture.token_embeddings():
            held.callback(embedding.register_forward_hook(with_gradient).remove)

    def _run(self, traces: dict[int, Trace]) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
        """Returns the sampled logits, the random gradient sent back from them, and the layers' order."""
        replayer = self._replayer
        vocabulary = self._recording.vocabulary
        called: list[int] = []
        with ExitStack() as held:
            self._tap(held, traces, called)
            held.enter_context(_without_dropout(replayer))
            held.enter_context(torch.enable_grad())
            model = self._architecture.body if replayer.subject.adapters.adds_tokens else None
            logits = replayer.run(self._sample.call, self._sample, model)
            order = list(called)  # Checkpointing will call them again.
            if vocabulary is not None:
                logits = logits[..., vocabulary.to(logits.device)]
            gradient = torch.randn(logits.shape, generator=torch.Generator().manual_seed(replayer.job.rank))
            gradient = (gradient / math.sqrt(logits.shape[-1])).to(logits.dtype)
            with replayer.in_pass():
                logits.backward(gradient.to(logits.device))
        return whole(logits), gradient, order

    def _gradient_shares(self, names: list[str]) -> Values:
        """Returns this rank's share of each tensor's mean gradient over ranks."""
        replayer = self._replayer
        shares = {}
        for name in names:
            entry = replayer.adapter[name]
            if not entry.optimized:
                continue
            gradient = self._sampled_rows(self._map.places[name], replayer.subject.gradient(name))
            if not (entry.external or replayer.layout.is_split(entry.parameter)):
                shares[name] = gradient / replayer.job.world_size
            elif replayer.job.rank == 0:  # It is the mean already.
                shares[name] = gradient
        return shares

    def _record_pass(self) -> None:
        replayer = self._replayer
        ids = self._sample.ids
        known = self._map.known
        replayer.layout.settle()
        values = {}
        for name in known:
            value = replayer.layout.whole(replayer.adapter[name].parameter)
            values[name] = self._sampled_rows(self._map.places[name], value)
        replayer.subject.clear_gradients()
        traces = {index: Trace() for index in range(len(self._layers))}
        logits, logits_gradient, order = self._run(traces)
        gradients = self._gradient_shares(known)
        if not order or not all({ENTRY, EXIT} <= traces[index].values.keys() for index in order):
            raise CannotRebuildError("the trainer does not call its layers as modules")
        if traces[order[0]].values[ENTRY].shape[:2] not in (ids.shape, ids.T.shape):
            raise CannotRebuildError("the layers are given other tokens than the model is")
        links = [
            (
                of_link(earlier.values, later.values, (EXIT, ENTRY), ids.numel()),
                of_link(later.gradients, earlier.gradients, (ENTRY, EXIT), ids.numel()),
            )
            for earlier, later in pairwise(traces[index] for index in order)
        ]
        sampled = {index: traces[index] for index in self._recording.layers if index in order}
        values = values if replayer.job.rank == 0 else {}
        self._recording.passes.append(
            Pass(ids, logits, logits_gradient, sampled, values, gradients, order, links)
        )

    def _tower_layers(self) -> dict[str, torch.nn.Module]:
        """Returns a sample of those whose output the model uses."""
        name, stack = next(iter(stacks_of(self._architecture.body, for_images=True).items()), ("", []))
        layers = {f"{name}.{index}": layer for index, layer in enumerate(stack)}
        used = [
            name for name in layers if not any(matches(name, one) for one in self._replayer.job.unreached)
        ]
        return {used[index]: layers[used[index]] for index in _sample_of([layers[name] for name in used], [])}

    def _record_tower(self) -> None:
        recording = self._recording
        layers = self._tower_layers()
        recording.tower_layers = {name: f"layer {name.rpartition('.')[2]} of the tower" for name in layers}
        images = self._architecture.images
        try:
            if images is None:
                raise CannotRebuildError("the model has no processor of transformers' for its images")
            if None in recording.declined:
                raise CannotRebuildError(recording.declined[None])
            with _without_dropout(self._replayer):
                recording.tower = record_tower(self._replayer, images, layers)
        except CannotRebuildError as error:
            recording.tower_declined = str(error)
            return
        names = [name for name in self._map.known if has_role(name, "for-images")]
        recording.tower.gradients = self._gradient_shares(names)

    def record(self) -> None:
        replayer = self._replayer
        subject = replayer.subject
        unknown = self._set_unknown_aside()
        self._recording.uncovered = unknown
        if any(replayer.peers.gather(bool(unknown))):
            subject.set_values((name, replayer.initial[name]) for name in unknown)
        changed = list(unknown)
        replayer.training.unsampled.put(final=False)  # As in the files, where the reference reads them.
        try:
            if subject.kernels.present:
                self._record_pass()  # As the trainer left it, since the kernels' copy may be out of date.
            changed += self._map.known
            subject.set_values(self._strengthened())
            self._record_pass()
            if replayer.has_images and self._architecture.takes_any_text and not self._recording.is_whole:
                self._record_tower()
        finally:
            if not replayer.interrupted:
                subject.set_values((name, replayer.final[name]) for name in changed)
                replayer.training.unsampled.put(final=True)


@analysis("layers_recorded", untouched=True, after=("saved",), tokens=True)
def record_layers(replayer: Replayer) -> bool:
    recording = Recording()
    try:
        _Recorder(replayer, recording).record()
    except (CannotRebuildError, NotUnderstoodError) as error:
        reason = str(error).removesuffix(".")
        recording.declined = {None: reason[:1].lower() + reason[1:]}
        recording.passes = []
        recording.tower = None
    torch.save(recording, recording_file(replayer.job.kept, replayer.job.rank))
    return True
