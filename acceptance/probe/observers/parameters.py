"""Sorts a model's parameters into the adapter and the frozen base."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from ..layouts import Layout
from ..tensors import Pairs, Values, plain_name, shape_of
from ..weight_files import ModelFiles
from .unsampled import left_out

_ADAPTER_NAME = re.compile(r"lora_|modules_to_save|trainable_tokens")
_ONE_EXPERT = re.compile(r"experts\.\d+\.")
# LoRA starts one factor at zero, and the other has no gradient until that one has moved.
_WAITS = re.compile(r"lora_a(\.|$)|lora_embedding_b", re.IGNORECASE)


def _idle_adapters(model: torch.nn.Module) -> set[str]:
    """Those that are loaded, and active in no layer."""
    lists = (
        getattr(module, "active_adapters", None)
        for module in model.modules()
        if hasattr(module, "base_layer")
    )
    active = {name for names in lists if isinstance(names, list) for name in names}
    return set(getattr(model, "peft_config", None) or ()) - active if active else set()


@dataclass
class Trained:
    parameter: torch.Tensor
    external: bool
    """Outside the module tree, or managed: perhaps on one rank only, its gradient not autograd's."""
    optimized: bool
    key: str | None
    """The key under which it must be saved, where that is known."""
    experts: int
    """How many experts share the tensor; 0 if it belongs to none."""
    experts_last: bool
    waits: bool
    managed: bool = False

    def drop_gradient(self) -> None:
        if not self.external:
            self.parameter.grad = None
        elif self.parameter.grad is not None:
            self.parameter.grad.zero_()  # Its owner may refuse to find it gone.

    def by_expert(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with one row for each expert, or a single row."""
        count = max(self.experts, 1)
        return tensor.reshape(-1, count).T if self.experts_last else tensor.reshape(count, -1)


def _peft_key(name: str, adapters: Iterable[str]) -> str:
    for adapter in adapters:
        name = re.sub(rf"(\.modules_to_save|(?<=\w))\.{re.escape(adapter)}(?=\.|$)", "", name)
    name = name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
    return name if name.startswith("base_model.") else f"base_model.model.{name}"


class Parameters:
    def __init__(self, layout: Layout, optimizers: list[torch.optim.Optimizer], files: ModelFiles) -> None:
        self.layout, self.model = layout, layout.model
        self.adapter: dict[str, Trained] = {}
        self.base: Values = {}
        self.idle: set[str] = set()
        """Tensors of `base` that belong to an adapter which is not active."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        optimized = {id(parameter): parameter for group in groups for parameter in group["params"]}
        self.peft = next(
            (one for one in self.model.modules() if getattr(one, "peft_config", None)), self.model
        )
        self.trains_weights = self._trains_weights(files)
        self._sort_tree(optimized, files)
        self.unsampled = left_out({n: e.parameter for n, e in self.adapter.items() if self.trains_weights})
        """Trained, and not in `adapter`."""
        for name in self.unsampled:
            del self.adapter[name]
        self._find_waiting()
        in_tree = {id(parameter) for parameter in self.model.parameters()}
        keys = layout.outside_keys()
        outside = [parameter for key, parameter in optimized.items() if key not in in_tree]
        for index, parameter in enumerate(outside):
            key = keys.get(id(parameter))
            name = key or f"external[{index}]({'x'.join(map(str, parameter.shape))})"
            experts = parameter.shape[0] if parameter.dim() == 3 else 0
            # Without a name, a tensor that starts nonzero is taken for an A matrix.
            waits = bool(_WAITS.search(key)) if key else bool(parameter.detach().any())
            self.adapter[name] = Trained(parameter, True, True, key, experts, False, waits, bool(key))
        self.trained_base = [
            name
            for name, t in self.base.items()
            if t.requires_grad and id(t) in optimized and name not in self.idle
        ]

    def _trains_weights(self, files: ModelFiles) -> bool:
        """As is seen, whatever the case says. The trained weights then stand in the adapter's place."""
        trained = {plain_name(name): one for name, one in self.model.named_parameters() if one.requires_grad}
        if getattr(self.peft, "peft_config", None) or any(map(_ADAPTER_NAME.search, trained)):
            return False
        own = sum(bool(files.find(name, tuple(shape_of(one)))) for name, one in trained.items())
        return self.layout.job.trains_weights or (own > 0 and 10 * own >= 9 * len(trained))

    def _find_waiting(self) -> None:
        """In other adapters too, a factor that starts at zero keeps the gradient from those beside it."""
        others = {name: entry for name, entry in self.adapter.items() if "lora_" not in name}
        if self.config is None or not others:
            return
        zero = {name for name, entry in others.items() if not self.layout.whole(entry.parameter).any()}
        modules = {name.partition(f".{self.active}")[0].rpartition(".")[0] for name in zero}
        for name, entry in others.items():
            entry.waits |= (
                name not in zero and name.partition(f".{self.active}")[0].rpartition(".")[0] in modules
            )

    def _sort_tree(self, optimized: dict[int, torch.Tensor], files: ModelFiles) -> None:
        configs = getattr(self.peft, "peft_config", None) or {}
        trains_bias = any(getattr(config, "bias", "none") != "none" for config in configs.values())
        modules = {plain_name(name): module for name, module in self.model.named_modules()}
        idle = _idle_adapters(self.peft)
        self.active = next((name for name in configs if name not in idle), "default")
        self.config = configs.get(self.active)
        for wrapped_name, parameter in self.model.named_parameters():
            name = plain_name(wrapped_name)
            in_optimizer = id(parameter) in optimized
            managed = self.layout.manages(name)
            shape = shape_of(parameter)
            added = parameter.requires_grad and (self.trains_weights or not files.find(name, tuple(shape)))
            if managed and not (in_optimizer and self.layout.job.rank == 0):
                continue  # What is left of it here is a placeholder.
            bias = trains_bias and name.endswith(".bias") and parameter.requires_grad
            if (marker := _ADAPTER_NAME.search(name)) and idle & set(name[marker.end() :].split(".")[1:2]):
                self.idle.add(name)
            if name in self.idle or not (marker or added or bias):
                self.base[name] = parameter
                continue
            # peft packs the factors of fused experts into one matrix: by rows in A, interleaved in B.
            packed = getattr(modules.get(name.partition(".lora_")[0]), "num_experts", 1)
            packed = packed if isinstance(packed, int) and packed > 1 and len(shape) == 2 else 0
            stacked = shape[0] if len(shape) == 3 and "expert" in name else 0
            self.adapter[name] = Trained(
                parameter,
                external=managed,
                optimized=in_optimizer,
                key=_peft_key(name, configs)
                if configs and _ADAPTER_NAME.search(name) and not self.layout.adds(name)
                else None,
                experts=packed or stacked or int(bool(_ONE_EXPERT.search(name))),
                experts_last=bool(packed) and ".lora_B." in name,
                waits=bool(_WAITS.search(name)),
                managed=managed,
            )

    @property
    def start(self) -> str:
        """The initialisation that the adapter's config names, in lower case."""
        return str(getattr(self.config, "init_lora_weights", True)).lower()

    def saved_in(self, output: str | Path) -> Path:
        """peft gives an adapter with a name of its own a folder."""
        named = Path(output, self.active)
        return named if self.active != "default" and named.is_dir() else Path(output)

    @property
    def size(self) -> int:
        """The adapter's, in bytes."""
        return sum(shape_of(e.parameter).numel() * e.parameter.element_size() for e in self.adapter.values())

    def values(self) -> Pairs:
        return ((name, self.layout.whole(entry.parameter)) for name, entry in self.adapter.items())

    def gradients(self) -> Pairs:
        grads = ((name, self.layout.gradient(entry.parameter)) for name, entry in self.adapter.items())
        return ((name, grad) for name, grad in grads if grad is not None)

    def gradient(self, name: str) -> torch.Tensor:
        """Zero if there is none."""
        gradient = self.layout.gradient(parameter := self.adapter[name].parameter)
        return torch.zeros(shape_of(parameter)) if gradient is None else gradient.float()

    def set_values(self, values: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.layout.settle()
        for name, value in values:
            self.layout.assign(self.adapter[name].parameter, value)
        self.layout.refresh()

    def clear_gradients(self) -> None:
        """Before a backward pass of the probe's own."""
        for entry in self.adapter.values():
            entry.drop_gradient()
            if entry.optimized:
                entry.parameter.requires_grad_(True)
        self.layout.prepare_backward()
