"""The whole reference model on the CPU, with one layer's weights in memory at a time."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ..subject.architecture import Reference
from ..subject.roles import has_role
from .models import build_without_weights, ends_of, forget_merges, is_tied, merge_layers
from .recording import Adapter, find_layers
from .weightless import fitted, is_experts, load_buffers, placeholder
from .weights import Files, Weights


class Streamed:
    def __init__(
        self,
        files: Files,
        dtype: torch.dtype,
        kept: Collection[str],
        heartbeat: Callable[[], None],
        *,
        reference: Reference,
    ) -> None:
        """`kept` are modules that stay in memory, because the adapter copies them."""
        self.model = build_without_weights(files, reference, dtype)
        self._is_merging = False
        self._weights = Weights(files, Adapter(), {})
        self._heartbeat = heartbeat
        prefix, layers = find_layers(self.model)
        self._fused = {name for name, module in self.model.named_modules() if is_experts(name, module)}
        self._streamed: dict[Any, list[tuple[str, torch.Tensor]]] = {layer: [] for layer in layers}
        load_buffers(files, self.model, "")
        embedding, head = ends_of(self.model)
        for name, parameter in self.model.named_parameters():
            is_kept = parameter.dim() < 2 or any(f".{module}." in name for module in kept)
            is_stored = files.index.lookup(name) is not None
            if name.startswith(f"{prefix}.") and not is_kept:
                index = int(name.removeprefix(f"{prefix}.").partition(".")[0])
                self._streamed[layers[index]].append((name, parameter))
            elif head is not None and parameter is head.weight and is_tied(self.model) and not is_stored:
                head.weight = embedding.weight
            elif is_stored or not has_role(name, "tower"):
                self._fill(name, parameter)
        for layer in layers:
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave)

    def _fill(self, name: str, parameter: torch.Tensor) -> None:
        self._heartbeat()
        filled = torch.empty(parameter.shape, dtype=parameter.dtype)
        if name.rpartition(".")[0] in self._fused:
            for expert, part in enumerate(filled):
                self._heartbeat()
                part.copy_(fitted(name, self._weights.expert(name, expert), part.shape))
        else:
            filled.copy_(fitted(name, self._weights.tensor(name), filled.shape))
        parameter.data = filled

    def merge(self) -> None:
        """From now on each layer has its adapter merged into it as it is read."""
        inside = {module for layer in self._streamed for module in layer.modules()}
        merge_layers([module for module in self.model.modules() if module not in inside])
        self._is_merging = True

    def _enter(self, layer: torch.nn.Module, _args: Any) -> None:
        for name, parameter in self._streamed[layer]:
            self._fill(name, parameter)
        if self._is_merging:
            merge_layers(list(layer.modules()))

    def _leave(self, layer: torch.nn.Module, _args: object, _output: object) -> None:
        forget_merges(list(layer.modules()))
        for _, parameter in self._streamed[layer]:
            parameter.data = placeholder(parameter)
