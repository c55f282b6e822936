"""Says which weight each trained tensor changes, and how, so that the reference can do the same."""

from collections.abc import Callable

import torch

from ..reference.recording import Adapter, CannotRebuildError
from ..subject.adapters import Mapping
from ..subject.names import name_in_files
from ..subject.quantisation import map_frozen_weight
from ..subject.roles import has_role
from .replayer import Replayer


class AdapterMap:
    """It covers the modules whose names are `wanted`."""

    def __init__(
        self,
        replayer: Replayer,
        wanted: Callable[[str], bool],
        sampled_rows: Callable[[str, torch.Tensor], torch.Tensor],
    ) -> None:
        self.adapter = Adapter()
        self.places: dict[str, str] = {}
        """For each tensor of the adapter in those modules: the name of the module that holds it."""
        self.problems: dict[str, str] = {}
        """By module."""
        self._subject = replayer.subject
        self._name_of = {id(tensor): name for name, tensor in replayer.subject.tensors.items()}
        self._mapping = Mapping(
            self.adapter,
            names={id(entry.parameter): name for name, entry in replayer.adapter.items()},
            initial=replayer.initial,
            external={name for name, entry in replayer.adapter.items() if entry.external},
            layout=replayer.layout,
            sampled_rows=sampled_rows,
        )
        for wrapped_name, module in replayer.architecture.body.named_modules():
            name = name_in_files(wrapped_name)
            if not wanted(name):
                continue
            try:
                self._add(name, module)
            except CannotRebuildError as error:
                self.problems[name] = str(error)

    @property
    def known(self) -> list[str]:
        """The trained tensors that the reference can apply."""
        return list(dict.fromkeys(name for names in self.adapter.by_weight().values() for name in names))

    def _add(self, name: str, module: torch.nn.Module) -> None:
        for key, parameter in module.named_parameters(recurse=False):
            if trained := self._mapping.names.get(id(parameter)):
                self.places[trained] = name
                if weight := self._replaced_weight(name, key):
                    self.adapter.replaced.setdefault(weight, trained)
            elif has_role(name, "new-head") and self._subject.stored(self._name_of[id(parameter)]) is None:
                self.adapter.new_head[f"{name}.{key}"] = self._subject.layout.whole(parameter)
            elif key == "weight":
                map_frozen_weight(name, module, parameter, self._mapping)
        self._subject.adapters.map_module(name, module, self._mapping)
        self.places |= self._subject.kernels.map_module(name, module, self._mapping)

    def _replaced_weight(self, module: str, key: str) -> str | None:
        """Returns the weight of the reference that a trained tensor takes the place of, if there is one."""
        subject = self._subject
        weight = f"{module}.{key}"
        if not subject.architecture.has_known_names:
            return None
        if copied := subject.adapters.copied_weight(module, key):
            return copied
        if subject.trains_weights:
            return None if has_role(module, "experts-module") else weight
        is_new_head = has_role(module, "new-head") and not has_role(weight, "adapter")
        return weight if is_new_head or subject.files.lookup(weight) else None
