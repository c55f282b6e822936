"""Each weight as the model should compute with it: the file's, in fp32, with the adapter folded in."""

from pathlib import Path

import torch

from ..subject.model_files import ModelFiles
from ..subject.names import FUSED_PARTS, ONE_EXPERT_WEIGHT, PROJECTIONS
from ..tensors import Values, relative_error
from ..weight_files import Stored
from .quantised import read_weight, rounded_to
from .recording import Adapter, CannotRebuildError, Lora


class Files:
    """The frozen weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = ModelFiles(folder)
        self.config = self.index.config
        text = self.config.get("text_config") or {}
        quantisation = self.config.get("quantization_config") or text.get("quantization_config")
        self.quantised = bool(quantisation)
        self._block = (quantisation or {}).get("weight_block_size")

    def read(self, name: str, rows: torch.Tensor | None = None) -> torch.Tensor:
        module, _, last = name.rpartition(".")
        stored = self.index.lookup(name)
        if stored and rows is not None and not stored.coded:
            return torch.stack([stored.row(row) for row in rows.tolist()]).float()
        if last == "weight":
            tensor = read_weight(lambda key: self.index.lookup(f"{module}.{key}"), module, self._block)
        elif stored is None or stored.coded:
            raise CannotRebuildError(f"the model's files have no {name} in a form that is read")
        else:
            tensor = stored.load().float()
        return tensor if rows is None else tensor[rows]

    def fused(self, name: str, expert: int) -> torch.Tensor | list[str]:
        """One expert's slice of a fused tensor, or the weights to join for it."""
        stored = self.index.lookup(name)
        if stored and not stored.coded and expert < stored.shape[0]:
            return stored.row(expert).float()
        if parts := self.index.parts_of(name, expert):
            return [f"{part}.weight" for part in parts]
        raise CannotRebuildError(f"the model's files have no {name} in a form that is read")


class Weights:
    def __init__(
        self, files: Files, adapter: Adapter, values: Values, dtype: torch.dtype = torch.float32
    ) -> None:
        """In a 16-bit `dtype`, what the trainer rounds out of sight is rounded here too."""
        self.files = files
        self._adapter = adapter
        self._dtype = dtype
        self._noisy = dtype != torch.float32
        self.leaves = {name: value.float().clone().requires_grad_() for name, value in values.items()}
        self.requantised: dict[str, tuple[float, float]] = {}
        """How far each module that was quantised on loading is from its file, and how far rounding goes."""

    def _frozen(self, name: str, rows: torch.Tensor | None) -> torch.Tensor:
        module, _, last = name.rpartition(".")
        if name in self._adapter.new_head:
            return self._adapter.new_head[name].float()
        weight = self.files.read(name, rows)
        state = self._adapter.quantised.get(module)
        if last == "weight" and state:
            loaded = read_weight(lambda key: Stored.of(state[key]) if key in state else None, module, None)
            loaded = loaded if rows is None else loaded[rows]
            rounding = relative_error(rounded_to(weight, 8 if "SCB" in state else 4), weight)
            self.requantised[module] = (relative_error(loaded, weight), rounding)
            weight = loaded
        return self._rounded(name, weight)

    def _rounded(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        for module, bits in self._adapter.rounded.items() if self._noisy and weight.dim() == 2 else ():
            if name.startswith(f"{module}."):
                return rounded_to(weight, bits)
        return weight

    @staticmethod
    def _product(lora: Lora, a: torch.Tensor, b: torch.Tensor, expert: int | None) -> torch.Tensor:
        """Returns scaling * B A, for A of (rank, in_features) and B of (out_features, rank)."""
        if lora.packed:  # By rows in A, interleaved in B.
            a = a.view(lora.packed, -1, a.shape[-1])[expert]
            b = b.view(len(b), -1, lora.packed)[..., expert]
        elif a.dim() == 3:
            a = a[expert]
            b = b[expert]
        elif lora.a_rows and lora.b_rows:
            a = a[slice(*lora.a_rows)]
            b = b[slice(*lora.b_rows)]
        product = (lora.scaling * b) @ a
        return product.T if lora.transposed else product

    def _change(self, key: str, expert: int | None) -> torch.Tensor | float:
        loras = self._adapter.loras.get(key, ())
        return sum(self._product(lora, self.leaves[lora.a], self.leaves[lora.b], expert) for lora in loras)

    def _as_loaded(
        self, weight: torch.Tensor, lora: Lora, origin: tuple[torch.Tensor, ...], expert: int | None
    ) -> torch.Tensor:
        """PiSSA and its like take the first product out of the base. Other starts leave it alone."""
        first_a, first_b, loaded = origin
        residual = weight - self._product(lora, first_a.float(), first_b.float(), expert)
        return min(weight, residual, key=lambda base: relative_error(base.flatten()[: len(loaded)], loaded))

    def _adapted(self, name: str, weight: torch.Tensor, expert: int | None = None) -> torch.Tensor:
        for lora in self._adapter.loras.get(name, ()):
            a = self.leaves[lora.a]
            b = self.leaves[lora.b]
            if lora.origin:
                # The two terms cancel, and can each be far larger than their sum. Their rounding stays.
                weight = self._as_loaded(weight, lora, lora.origin, expert).to(self._dtype).float()
                a = a.to(self._dtype).float()
                b = b.to(self._dtype).float()
            weight = weight + self._product(lora, a, b, expert)
            if lora.magnitude:  # DoRA, which takes the norm for a constant.
                axis = 0 if lora.transposed else 1
                lengths = weight.detach().norm(dim=axis, keepdim=True)
                weight = weight * self.leaves[lora.magnitude].view_as(lengths) / lengths
        return weight

    def tensor(
        self, name: str, rows: torch.Tensor | None = None, *, stored_as: str | None = None
    ) -> torch.Tensor:
        if name in self._adapter.replaced:
            return self.leaves[self._adapter.replaced[name]]
        weight = self._frozen(stored_as or name, rows)
        if name in self._adapter.replaced_rows:
            trained, tokens = self._adapter.replaced_rows[name]
            present = torch.arange(len(weight)) if rows is None else rows
            known = torch.isin(torch.tensor(tokens), present)
            places = torch.searchsorted(present, torch.tensor(tokens)[known])
            weight = weight.index_copy(0, places, self.leaves[trained][known])
        weight = self._adapted(name, weight)
        if match := ONE_EXPERT_WEIGHT.fullmatch(name):
            key = f"{match['experts']}.*.{PROJECTIONS.get(match['projection'])}"
            weight = weight + self._change(key, int(match["number"]))
        return weight

    def expert(self, name: str, expert: int) -> torch.Tensor:
        found = self.files.fused(name, expert)
        if isinstance(found, list):
            return self._adapted(name, torch.cat([self.tensor(part) for part in found]), expert)
        module, _, last = name.rpartition(".")
        parts = FUSED_PARTS[last][0] if last in FUSED_PARTS else ()
        keys = [f"{module}.*.{PROJECTIONS[part]}" for part in parts]
        found = self._rounded(name, found)
        if keys and all(key in self._adapter.loras for key in keys):
            found = found + torch.cat([self._change(key, expert) for key in keys])
        return self._adapted(name, found, expert)
