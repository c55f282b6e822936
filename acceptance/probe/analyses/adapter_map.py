"""Says which weight each trained tensor changes, and how, so that the reference can do the same."""

import re
from collections.abc import Callable, Iterator

import torch

from ..reference.recording import FP8, Adapter, CannotRebuildError, Lora, module_name
from ..tensors import shape_of
from ..weight_files import base_name
from .replayer import Replayer

_COPY = re.compile(r"\.modules_to_save\.([^.]+)")
_SAMPLE = 256


def _weight_name(name: str) -> str:
    return base_name(module_name(name))


def trainable_tokens(module: torch.nn.Module) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """For peft's layer of trainable tokens: each active adapter's rows, and the tokens that they are for."""
    rows = module._modules.get("trainable_tokens_delta")
    for active in module.active_adapters if rows is not None else ():
        if active in rows:
            yield rows[active], [int(token) for token in module.token_indices[active]]


class AdapterMap:
    """Of the parts of `model` whose names are `wanted`."""

    def __init__(
        self,
        replayer: Replayer,
        model: torch.nn.Module,
        wanted: Callable[[str], bool],
        shrink: Callable[[str, torch.Tensor], torch.Tensor],
    ) -> None:
        self._replayer, self._shrink = replayer, shrink
        self._names = {id(entry.parameter): name for name, entry in replayer.adapter.items()}
        self.adapter = Adapter()
        self.places: dict[str, str] = {}
        """For each tensor of the adapter in those parts: the name of the module that holds it."""
        self.problems: dict[str, str] = {}
        """By module."""
        for wrapped, module in model.named_modules():
            if wanted(name := _weight_name(wrapped)):
                try:
                    self._add(name, module)
                except CannotRebuildError as error:
                    self.problems[name] = str(error)

    @property
    def known(self) -> list[str]:
        loras = (lora for loras in self.adapter.loras.values() for lora in loras)
        factors = (name for lora in loras for name in (lora.a, lora.b, lora.magnitude) if name)
        rows = (name for name, _tokens in self.adapter.replaced_rows.values())
        return list(dict.fromkeys([*factors, *self.adapter.replaced.values(), *rows]))

    def _add(self, name: str, module: torch.nn.Module) -> None:
        for key, parameter in module.named_parameters(recurse=False):
            if trained := self._names.get(id(parameter)):
                self.places[trained] = name
                copy, weight = _COPY.search(name), f"{_COPY.sub('', name)}.{key}"
                whole, fused = self._replayer.parameters.trains_weights, name.endswith(".experts")
                if copy or (not fused if whole else self._replayer.training.files.lookup(weight)):
                    self.adapter.replaced.setdefault(weight, trained)
            elif key == "weight":
                self._add_frozen(name, module, parameter)
        if isinstance(getattr(module, "scaling", None), dict) and hasattr(module, "lora_A"):
            for weight, lora in self._peft(name, module):
                self.adapter.loras.setdefault(weight, []).append(lora)
        for parameter, tokens in trainable_tokens(module):
            if trained := self._names.get(id(parameter)):
                self.adapter.replaced_rows[f"{name}.weight"] = (trained, tokens)
        self.places |= self._replayer.layout.map_module(name, module, self._names, self.adapter)

    def _add_frozen(self, name: str, module: torch.nn.Module, weight: torch.Tensor) -> None:
        if ".experts." in name and not shape_of(weight).numel():
            return
        if type(weight).__module__.startswith("bitsandbytes"):
            self.adapter.quantised[name] = {
                key: self._replayer.layout.whole(value) for key, value in module.state_dict().items()
            }
            if weight.dtype == torch.int8:
                self.adapter.rounded[name] = 8  # So are its inputs.
        elif weight.is_floating_point() and weight.element_size() == 1:
            self.adapter.rounded[name] = FP8  # Its kernels round their inputs alike.
        elif not weight.is_floating_point() or "torchao" in type(weight).__module__:
            raise CannotRebuildError(f"{name} was quantised as it was loaded, in a form that is not read")

    def _peft(self, name: str, module: torch.nn.Module) -> Iterator[tuple[str, Lora]]:
        configs = getattr(self._replayer.parameters.peft, "peft_config", {})
        for active in () if module.disable_adapters else module.active_adapters:
            embeds, dora = active in module.lora_embedding_A, module.use_dora.get(active)
            if not embeds and active not in module.lora_A:
                continue
            if module.merged or getattr(configs.get(active), "init_lora_weights", None) == "loftq":
                raise CannotRebuildError(f"the adapter has been written into the weight of {name}")
            a, b = (
                (module.lora_embedding_A[active], module.lora_embedding_B[active])
                if embeds
                else (module.lora_A[active].weight, module.lora_B[active].weight)
            )
            variant = active in getattr(module, "lora_variant", {}) and not dora
            biased = not embeds and module.lora_B[active].bias is not None
            if (
                variant
                or biased
                or (dora and embeds)
                or a.dim() != 2
                or not {id(a), id(b)} <= self._names.keys()
            ):
                continue
            packed = getattr(module, "num_experts", 1)
            packed = packed if hasattr(module, "parameter_name") and packed > 1 else 0
            lora = Lora(self._names[id(a)], self._names[id(b)], float(module.scaling[active]), packed=packed)
            lora.transposed = (
                not getattr(module, "_did_swap_in_out_features", False)
                if packed
                else bool(embeds or getattr(module, "fan_in_fan_out", False))
            )
            lora.magnitude = self._names[id(module.lora_magnitude_vector[active].weight)] if dora else None
            lora.origin = self._origin(name, module, lora)
            yield f"{name}.{getattr(module, 'parameter_name', 'weight')}", lora

    def _origin(
        self, name: str, module: torch.nn.Module, lora: Lora
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        a, b = (self._replayer.initial[key] for key in (lora.a, lora.b))
        if lora.packed or not (a.any() and b.any()) or self._replayer.adapter[lora.a].external:
            return None
        weight = module.get_base_layer().weight
        if type(weight).__module__.startswith("bitsandbytes"):
            raise CannotRebuildError(f"{name} is quantised, and its adapter may have been taken out of it")
        return (
            self._shrink(name, a),
            self._shrink(name, b),
            self._shrink(name, self._replayer.layout.whole(weight)).flatten()[:_SAMPLE].clone(),
        )
