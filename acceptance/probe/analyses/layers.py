"""Records a few tokens' way through a sample of layers, and back, for the layers launch to compare."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from .. import routing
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
    find_layers,
    hidden_state,
    module_name,
    recording_file,
    tap_layer,
)
from ..tensors import Pairs, Values, shape_of, spread, tensors_in, whole
from .adapter_map import AdapterMap, trainable_tokens
from .registry import analysis
from .replayer import Replayer

_ROWS, _LENGTH, _WORDS = 2, 16, 512
_TRAINED_TOKENS = 4
_ALL_UP_TO, _MOST_LAYERS = 4, 8
_STRENGTH = 0.3
_RANDOM = re.compile("drop|jitter")
_AROUND = re.compile("v_head|prompt_encoder")
_ROPE = ("rope_scaling", "rope_parameters", "max_position_embeddings")


def _library_class(module: torch.nn.Module) -> type | None:
    """FSDP2 and trainers derive classes of their own."""
    kinds = (
        k
        for k in type(module).__mro__
        if k.__module__.startswith(("transformers.models.", "transformers_modules."))
    )
    return next((kind for kind in kinds if hasattr(kind, "get_input_embeddings")), None)


def _sample(layers: Any, config: Any) -> list[int]:
    """The first, the middle and the last, and one of each kind."""
    stated = getattr(config, "layer_types", None) or ()
    kinds: dict[Any, int] = {}
    spaced = spread(list(range(len(layers))), _ALL_UP_TO if len(layers) <= _ALL_UP_TO else 3)
    for index in (*spaced, *range(len(layers))):
        children = tuple((name, type(child).__name__) for name, child in layers[index].named_children())
        kinds.setdefault((children, *stated[index : index + 1]), index)
    return sorted(list(dict.fromkeys([*spaced, *kinds.values()]))[:_MOST_LAYERS])


@contextmanager
def _without_dropout(replayer: Replayer) -> Iterator[None]:
    """In training mode all the same, since kernels and checkpointing differ outside it."""
    replayer.set_mode(training=True)
    owners: dict[int, Any] = {}
    for module in replayer.parameters.model.modules():
        module.training = module.training and "Dropout" not in type(module).__name__
        owners |= {
            id(owner): owner for owner in (module, vars(module).get("config")) if hasattr(owner, "__dict__")
        }
    rates = [
        (owner, key, value)
        for owner in owners.values()
        for key, value in vars(owner).items()
        if type(value) is float and value and (_RANDOM.search(key) or "Dropout" in type(owner).__name__)
    ]
    for owner, key, _ in rates:
        vars(owner)[key] = 0.0
    try:
        yield
    finally:
        for owner, key, value in rates:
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


class _Recorder:
    def __init__(self, replayer: Replayer, recording: Recording) -> None:
        self._replayer, self._recording = replayer, recording
        replayer.layout.settle()
        found = ((module, _library_class(module)) for module in replayer.parameters.model.modules())
        self._model: Any
        self._model, kind = next(((module, kind) for module, kind in found if kind), (None, None))
        if kind is None:
            raise CannotRebuildError("the trainer's model is not one of transformers' classes")
        config = self._model.config.get_text_config()
        recording.model_class, recording.remote = (
            kind.__name__,
            kind.__module__.startswith("transformers_modules"),
        )
        if replayer.job.args.get("rope_scaling"):
            recording.config = {key: value for key, value in config.to_dict().items() if key in _ROPE}
        self._prefix, self._layers = find_layers(self._model)
        recording.depth = len(self._layers)
        recording.layers = {
            at: f"{self._prefix.rpartition('.')[2]}.{at}" for at in _sample(self._layers, config)
        }
        self._embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        self._ends = tuple(
            f"{module_name(name)}." for name, m in self._model.named_modules() if m in (self._embedding, head)
        )
        # An embedding may have rows, as for images, that the head lacks.
        self._words = [shape_of(end.weight)[0] for end in (self._embedding, head) if end is not None]
        stored = replayer.training.files.lookup(f"{self._ends[0]}weight")
        words = min([*self._words, *(stored.shape[:1] if stored else ())])
        self._ids = self._tokens(config, words)
        trained = [
            token for one in self._model.modules() for _, own in trainable_tokens(one) for token in own
        ]
        # Tokens that the trainer has added have no row in the files, and are not sampled.
        trained = [token for token in trained if token < words]
        self._ids[0, : len(trained[:_TRAINED_TOKENS])] = torch.tensor(trained[:_TRAINED_TOKENS])
        if head is not None:
            others = torch.linspace(0, words - 1, _WORDS).long()
            own = replayer.peers.gather(self._ids.flatten())
            recording.vocabulary = torch.cat([others, torch.tensor(trained, dtype=torch.long), *own]).unique()
        self._map = AdapterMap(
            replayer, self._model, lambda name: self._scope(name) in (None, *recording.layers), self._shrink
        )
        recording.adapter = self._map.adapter
        recording.declined |= {self._scope(name): problem for name, problem in self._map.problems.items()}
        recording.dtype = self._dtype()

    def _tokens(self, config: Any, words: int) -> torch.Tensor:
        """This rank's own, but for padding, which has no gradient, and added tokens, which have no row."""
        tokens = self._replayer.snapshots[0].tokens
        usual = (tokens != (getattr(config, "pad_token_id", None) or -1)) & (tokens < words)
        tokens, count = tokens[usual] if usual.any() else torch.arange(1, 9), _ROWS * _LENGTH
        return tokens.repeat(-(-count // len(tokens)))[:count].view(_ROWS, _LENGTH)

    def _dtype(self) -> torch.dtype:
        """The coarsest that the layers compute in. TF32 has the mantissa of fp16."""
        setup, adapter = self._replayer.training.setup, self._map.adapter
        if setup.kt_layers or adapter.quantised or adapter.rounded:
            return torch.bfloat16
        compute = self._replayer.training.compute_dtype
        return torch.float16 if setup.tf32 and compute == torch.float32 else compute

    def _scope(self, name: str) -> int | None:
        match = re.match(rf"{re.escape(self._prefix)}\.(\d+)(\.|$)", name)
        return int(match[1]) if match else None

    def _shrink(self, module: str, tensor: torch.Tensor) -> torch.Tensor:
        """In the embedding and the head, to the sampled words."""
        vocabulary = self._recording.vocabulary
        axes = [axis for axis, size in enumerate(tensor.shape) if size in self._words]
        if vocabulary is None or not f"{module}.".startswith(self._ends) or not axes:
            return tensor
        return tensor.index_select(axes[0], vocabulary)

    def _set_unknown_aside(self) -> list[str]:
        """Tensors that the reference cannot apply. An adapter starts as no change, so they go back there."""
        replayer, places, known = self._replayer, self._map.places, set(self._map.known)
        unsampled = {
            id(p)
            for at, layer in enumerate(self._layers)
            if at not in self._recording.layers
            for p in layer.parameters()
        }
        scopes: dict[int | str | None, list[str]] = {}
        for name, entry in replayer.adapter.items():
            if name in known or id(entry.parameter) in unsampled or (entry.managed and name not in places):
                continue
            if _AROUND.search(name):
                continue
            place = places.get(name, "")
            local = self._scope(place) is not None or f"{place}.".startswith(self._ends)
            scopes.setdefault(self._scope(place) if local else "everywhere", []).append(name)
        for scope, names in scopes.items():
            starts = (replayer.initial[name] for name in names)
            neutral = (not start.any() or bool((start == 1).all()) for start in starts)
            if not (replayer.parameters.trains_weights or any(neutral)):
                reason = f"{names[0]} is trained in a way that is not known, and does not start as no change"
                for each in (None, *self._recording.layers) if isinstance(scope, str) else (scope,):
                    self._recording.declined[each] = reason
        return [name for names in scopes.values() for name in names]

    def _strengthened(self) -> Pairs:
        """After a step or two an adapter changes the output by less than 16 bits can show."""
        generator, final = torch.Generator().manual_seed(0), self._replayer.final
        for lora in (lora for loras in self._map.adapter.loras.values() for lora in loras):
            a, b = final[lora.a].float(), final[lora.b].float()
            rank = a.shape[-2] // max(lora.packed, 1)
            # In an embedding's adapter it is A that starts at zero.
            name, other = (lora.a, b) if self._replayer.adapter[lora.b].waits else (lora.b, a)
            size = _STRENGTH / (math.sqrt(a.shape[-1] * rank) * lora.scaling * float(other.std()) or math.inf)
            # KT's tensors are on one rank only, and must not change what the others draw.
            own = torch.Generator().manual_seed(1) if self._replayer.adapter[name].external else generator
            value = final[name]
            yield name, (value + size * torch.randn(value.shape, generator=own)).to(value.dtype)

    def _note_side_inputs(
        self, _layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        hidden = hidden_state(args, kwargs)
        if any(tensor is not hidden and tensor.grad_fn is not None for tensor in tensors_in((args, kwargs))):
            reason = "layers are handed more of what the model has computed than the hidden state"
            self._recording.declined |= dict.fromkeys(self._recording.layers, reason)

    def _run(self, traces: dict[int, Trace], order: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The sampled logits, and the random gradient that is sent back from them."""
        replayer, vocabulary = self._replayer, self._recording.vocabulary
        called: list[int] = []
        with ExitStack() as held:
            choices = held.enter_context(routing.recorded())
            held.enter_context(_without_dropout(replayer))
            for index, layer in enumerate(self._layers):
                held.callback(
                    layer.register_forward_pre_hook(
                        self._note_side_inputs, with_kwargs=True, prepend=True
                    ).remove
                )
                observe = partial(_observe, traces[index], choices)
                for undo in tap_layer(layer, observe, modules=index in self._recording.layers):
                    held.callback(undo)
                held.callback(
                    layer.register_forward_hook(partial(_note_call, traces[index], called, index)).remove
                )
            # Otherwise no gradient is passed back below the first adapter.
            hook = self._embedding.register_forward_hook(
                lambda _m, _a, out: out if out.requires_grad else out.detach().requires_grad_().clone()
            )
            held.callback(hook.remove)
            held.enter_context(torch.enable_grad())
            prompted = getattr(replayer.parameters.config, "is_prompt_learning", False)
            logits = replayer.call(
                model=self._model if prompted else None,
                input_ids=self._ids,
                attention_mask=torch.ones_like(self._ids),
                use_cache=False,
            )
            order += called  # Checkpointing will call them again.
            logits = logits if vocabulary is None else logits[..., vocabulary.to(logits.device)]
            gradient = torch.randn(logits.shape, generator=torch.Generator().manual_seed(replayer.job.rank))
            gradient = (gradient / math.sqrt(logits.shape[-1])).to(logits.dtype)
            with replayer.in_pass():
                logits.backward(gradient.to(logits.device))
        return whole(logits), gradient

    def _gradients(self, names: list[str]) -> Values:
        job, shares = self._replayer.job, {}
        for name in names:
            entry = self._replayer.adapter[name]
            if entry.optimized:
                reduced = entry.external or self._replayer.layout.is_split(entry.parameter)
                gradient = self._shrink(self._map.places[name], self._replayer.parameters.gradient(name))
                if job.rank == 0 or not reduced:
                    shares[name] = gradient / (1 if reduced else job.world_size)
        return shares

    def _pass(self) -> None:
        replayer, recording, known = self._replayer, self._recording, self._map.known
        replayer.layout.settle()
        values = {
            name: self._shrink(
                self._map.places[name], replayer.layout.whole(replayer.adapter[name].parameter)
            )
            for name in known
        }
        replayer.parameters.clear_gradients()
        traces, order = {index: Trace() for index in range(len(self._layers))}, list[int]()
        logits, gradient = self._run(traces, order)
        gradients, tokens = self._gradients(known), self._ids.numel()
        if not order or not all({ENTRY, EXIT} <= traces[index].values.keys() for index in order):
            raise CannotRebuildError("the trainer does not call its layers as modules")
        if traces[order[0]].values[ENTRY].shape[:2] not in (self._ids.shape, self._ids.T.shape):
            raise CannotRebuildError("the layers are given other tokens than the model is")
        links = [
            (
                of_link(one.values, other.values, (EXIT, ENTRY), tokens),
                of_link(other.gradients, one.gradients, (ENTRY, EXIT), tokens),
            )
            for one, other in pairwise(traces[index] for index in order)
        ]
        sampled = {index: traces[index] for index in recording.layers if index in order}
        own = values if replayer.job.rank == 0 else {}
        recording.passes.append(Pass(self._ids, logits, gradient, sampled, own, gradients, order, links))

    def record(self) -> None:
        replayer, parameters = self._replayer, self._replayer.parameters
        unknown = self._recording.uncovered = self._set_unknown_aside()
        if any(replayer.peers.gather(bool(unknown))):
            parameters.set_values((name, replayer.initial[name]) for name in unknown)
        changed = list(unknown)
        replayer.training.unsampled.put(final=False)  # As in the files, where the reference reads them.
        try:
            # As the trainer left it, since the kernels' copy may be out of date.
            if replayer.layout.keeps_a_copy:
                self._pass()
            changed += self._map.known
            parameters.set_values(self._strengthened())
            self._pass()
        finally:
            if not replayer.interrupted:
                parameters.set_values((name, replayer.final[name]) for name in changed)
                replayer.training.unsampled.put(final=True)


@analysis("layers_recorded")
def record_layers(replayer: Replayer) -> bool:
    recording = Recording()
    try:
        _Recorder(replayer, recording).record()
    except CannotRebuildError as error:
        recording.declined, recording.passes = {None: str(error)}, []
    torch.save(recording, recording_file(replayer.job.kept, replayer.job.rank))
    return True
