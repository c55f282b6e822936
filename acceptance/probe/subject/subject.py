"""The model as the first optimizer step finds it, with its tensors sorted into trained and frozen ones."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from ..blame import NotUnderstoodError
from ..layouts import layout_of, shape_of
from ..tensors import Pairs, Values
from ..weight_files import Stored
from .adapters import NamedModules
from .architecture import Architecture
from .finding import adapters_of, library_model_in
from .kernels import Kernels
from .libraries import exported
from .masters import find_masters
from .model_files import ModelFiles
from .names import canonical_name
from .quantisation import packed_weights
from .roles import has_role

SAMPLED_ABOVE = 2**26
"""Of trained weights with more elements than this, only a sample is followed step by step."""
_SAMPLE = 2**25


@dataclass
class Trained:
    parameter: torch.Tensor
    optimized: bool
    """Whether an optimizer holds it."""
    key: str | None
    """The key under which it must be saved, where that is known."""
    waits: bool
    """Whether it has no gradient until a factor that starts at zero has moved."""
    external: bool = False
    """Outside the module tree, or managed: perhaps on one rank only, its gradient not autograd's."""
    managed: bool = False
    """Whether kernels outside autograd compute with it."""
    experts: int = 0
    """How many experts share the tensor; 0 if it belongs to none."""
    experts_last: bool = False

    def drop_gradient(self) -> None:
        if not self.external:
            self.parameter.grad = None
        elif self.parameter.grad is not None:
            self.parameter.grad.zero_()  # Its owner may refuse to find it gone.

    def by_expert(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a view with one row for each expert, or a single row."""
        count = max(self.experts, 1)
        return tensor.reshape(-1, count).T if self.experts_last else tensor.reshape(count, -1)


def _outside_the_sample(trained: Values) -> Values:
    """The sample has each kind of tensor that fits, and is the same on every rank."""
    sizes = {name: shape_of(tensor).numel() for name, tensor in trained.items()}
    if sum(sizes.values()) <= SAMPLED_ABOVE:
        return {}
    shuffled = sorted(trained, key=lambda name: zlib.crc32(name.encode()))
    one_of_each_kind = {re.sub(r"\d+", "", name): name for name in shuffled}.values()
    rest = dict(trained)
    room = min(_SAMPLE, SAMPLED_ABOVE)
    for name in dict.fromkeys([*sorted(one_of_each_kind, key=sizes.__getitem__), *shuffled]):
        if sizes[name] <= room or len(rest) == len(trained):
            room -= sizes[name]
            del rest[name]
    return rest


class Subject:
    def __init__(self, architecture: Architecture, optimizers: list[torch.optim.Optimizer]) -> None:
        self.architecture = architecture
        self.model = architecture.model
        self.job = architecture.job
        self.layout = layout_of(self.model)
        self.files = ModelFiles(Path(self.job.model))
        architecture.open_files(self.files)
        self._prefix = canonical_name((library_model_in(self.model) or ("",))[0]) + "."
        wrapped = {canonical_name(name) for name, _ in self.model.named_parameters()}
        if len(set(map(self._name, wrapped))) < len(wrapped):  # The wrapper has a tensor of the same name.
            self._prefix = "."
        self.modules: NamedModules = [
            (self._name(name), module) for name, module in self.model.named_modules()
        ]
        self.tensors: Values = {self._name(name): tensor for name, tensor in self.model.named_parameters()}
        self.adapters = adapters_of(architecture, self.modules)
        kernels = next((kind for kind in exported("KERNELS") if kind.is_in(self.model)), Kernels)
        self.kernels: Kernels = kernels(self.model, self.job)

        self._packed = packed_weights(self.model)
        self._stored = {name: self._look_up(name) for name in self.tensors}
        self.trains_weights = self._trains_weights()
        """As is seen, whatever the case says. The trained weights then stand in the adapter's place."""
        self.adapter: dict[str, Trained] = {}
        self.base: Values = {}
        self.inactive: set[str] = set()
        """Tensors of `base` that belong to an adapter which is not active."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        optimized = {id(parameter): parameter for group in groups for parameter in group["params"]}
        self.loops_masters = find_masters(self.tensors, optimized)
        """What the optimizer steps in the place of a 16-bit tensor, by that tensor's name."""
        for name, master in self.loops_masters.items():
            del optimized[id(master)]
            optimized[id(self.tensors[name])] = self.tensors[name]
        for name, parameter in self.tensors.items():
            self._sort(name, parameter, optimized=id(parameter) in optimized)
        self.unsampled = self._set_unsampled_aside()
        """Trained, and not in `adapter`."""
        self._find_waiting()
        self._add_external(optimized)
        self.trained_base = [
            name
            for name, tensor in self.base.items()
            if tensor.requires_grad and id(tensor) in optimized and name not in self.inactive
        ]

    def _name(self, wrapped: str) -> str:
        """Within a wrapper that adds a head, a library's model keeps the names that it has by itself."""
        return f"{canonical_name(wrapped)}.".removeprefix(self._prefix).removesuffix(".")

    def _look_up(self, name: str) -> Stored | None:
        return self.architecture.stored(self.files, name, self.tensors[name], self.layout)

    def stored(self, name: str) -> Stored | None:
        """Returns a tensor's counterpart in the model's files."""
        return self._stored.get(name)

    def holds_codes(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._packed or not tensor.is_floating_point()

    def _trains_weights(self) -> bool:
        trainable = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        if self.adapters.has_config or any(has_role(name, "adapter") for name in trainable):
            return False
        if self.job.trains_weights:
            return True
        if not self.job.given_model and len(trainable) == len(self.tensors):
            return True
        in_files = sum(self.stored(name) is not None for name in trainable)
        return in_files > 0 and 10 * in_files >= 9 * len(trainable)

    def _sort(self, name: str, parameter: torch.Tensor, *, optimized: bool) -> None:
        managed = self.kernels.manages(name)
        if managed and not (optimized and self.job.rank == 0):
            return  # What is left of it here is a placeholder.
        if self.adapters.is_inactive(name):
            self.inactive.add(name)
            self.base[name] = parameter
            return
        is_added = self.trains_weights or self.stored(name) is None or self.adapters.trains_bias(name)
        if not (has_role(name, "adapter") or (parameter.requires_grad and is_added)):
            self.base[name] = parameter
            return
        experts, experts_last = self._experts_in(name, shape_of(parameter))
        self.adapter[name] = Trained(
            parameter,
            optimized=optimized,
            key=None if self.kernels.adds(name) else self.adapters.saved_key(name),
            waits=has_role(name, "waits"),
            external=managed,
            managed=managed,
            experts=experts,
            experts_last=experts_last,
        )

    def _experts_in(self, name: str, shape: torch.Size) -> tuple[int, bool]:
        packed, interleaved = self.adapters.packed_experts(name)
        if packed and len(shape) == 2:
            return packed, interleaved
        if len(shape) == 3 and has_role(name, "expert"):
            return shape[0], False
        return int(has_role(name, "one-expert")), False

    def _set_unsampled_aside(self) -> Values:
        if not self.trains_weights:
            return {}
        unsampled = _outside_the_sample({name: entry.parameter for name, entry in self.adapter.items()})
        for name in unsampled:
            del self.adapter[name]
        return unsampled

    def _find_waiting(self) -> None:
        """In other adapters too, a factor that starts at zero keeps the gradient from its partner."""
        if not self.adapters.has_config:
            return
        others = {name: entry for name, entry in self.adapter.items() if not has_role(name, "lora")}
        zero = {name for name, entry in others.items() if not self.layout.whole(entry.parameter).any()}
        modules = set(map(self.adapters.module_of, zero))
        for name, entry in others.items():
            entry.waits |= name not in zero and self.adapters.module_of(name) in modules

    def _add_external(self, optimized: dict[int, torch.Tensor]) -> None:
        in_tree = set(map(id, self.tensors.values()))
        keys = self.kernels.outside_keys()
        outside = [tensor for key, tensor in optimized.items() if key not in in_tree]
        for index, parameter in enumerate(outside):
            key = keys.get(id(parameter))
            if key is None and not parameter.requires_grad and parameter.grad is None:
                continue  # An optimizer may be handed frozen tensors, such as a reference model's.
            self.adapter[key or f"external[{index}]({'x'.join(map(str, parameter.shape))})"] = Trained(
                parameter,
                optimized=True,
                key=key,
                # Without a name, a tensor that starts nonzero is taken for an A matrix.
                waits=has_role(key, "waits") if key else bool(parameter.detach().any()),
                external=True,
                managed=bool(key),
                experts=parameter.shape[0] if parameter.dim() == 3 else 0,
            )

    def ensure_whole(self) -> None:
        """Raises NotUnderstoodError if the module is only the first of several that the loop calls."""
        if library_model_in(self.model):
            return
        head = self.architecture.outer_head
        in_head = set() if head is None else set(map(id, head.parameters()))
        if any(entry.external and id(entry.parameter) not in in_head for entry in self.adapter.values()):
            raise NotUnderstoodError(
                f"The loop calls a {type(self.model).__name__}, and trains other modules beside it, so its "
                "passes cannot be made again. Join them in the forward method of one module, and call that."
            )

    def dropout(self, in_training_mode: set[torch.nn.Module]) -> set[str]:
        """Returns which of `adapter` and `model` have any. Attention keeps its rate as a number."""
        places = set()
        for name, module in self.modules:
            rates = [value for key, value in vars(module).items() if key.endswith("dropout")]
            rates += [module.p] if isinstance(module, torch.nn.Dropout) else []
            if module in in_training_mode and any(isinstance(rate, float) and rate > 0 for rate in rates):
                places.add("adapter" if "lora_dropout" in name else "model")
        return places

    @property
    def is_collective(self) -> bool:
        """Whether ranks may wait for each other inside a pass."""
        return self.layout.collective or self.kernels.present

    @property
    def adapter_bytes(self) -> int:
        parameters = (entry.parameter for entry in self.adapter.values())
        return sum(shape_of(parameter).numel() * parameter.element_size() for parameter in parameters)

    @property
    def weights_dtype(self) -> torch.dtype:
        """The dtype that most of the model's own weights have."""
        sizes: dict[torch.dtype, int] = {}
        for tensor in (self.tensors if self.trains_weights else self.base).values():
            if tensor.is_floating_point():
                sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + shape_of(tensor).numel()
        return max(sizes, key=sizes.__getitem__, default=torch.float32)

    def values(self) -> Pairs:
        for name, entry in self.adapter.items():
            yield name, self.layout.whole(entry.parameter)

    def masters(self) -> Pairs:
        for name, entry in self.adapter.items():
            if name in self.loops_masters:
                yield name, self.layout.whole(self.loops_masters[name])
            elif entry.parameter.element_size() < 4:
                master = self.layout.master(entry.parameter)
                if master is not None:
                    yield name, master

    def gradients(self) -> Pairs:
        for name, entry in self.adapter.items():
            gradient = self.layout.gradient(self.loops_masters.get(name, entry.parameter))
            if gradient is not None:
                yield name, gradient

    def gradient(self, name: str) -> torch.Tensor:
        """Returns a trained tensor's gradient in fp32, or zeros if it has none."""
        parameter = self.adapter[name].parameter
        gradient = self.layout.gradient(parameter)
        return torch.zeros(shape_of(parameter)) if gradient is None else gradient.float()

    def set_values(self, values: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.layout.settle()
        for name, value in values:
            self.layout.assign(self.adapter[name].parameter, value)
        self.kernels.refresh()

    def clear_gradients(self) -> None:
        """Prepares for a backward pass of the probe's own."""
        for entry in self.adapter.values():
            entry.drop_gradient()
            if entry.optimized:
                entry.parameter.requires_grad_(True)
        self.layout.prepare_backward()
