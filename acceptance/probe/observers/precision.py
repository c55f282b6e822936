"""The device and the dtype that the model computes in."""

from typing import Any

import torch

from ..patching import Undo
from ..subject.architecture import Architecture


class Precision:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.autocast: torch.dtype | None = None
        self.activations: torch.dtype | None = None
        """Set if they have 16 bits. FSDP2 can compute in less than the weights have, without autocast."""

    def note_autocast(self, device: torch.device) -> None:
        if torch.is_autocast_enabled(device.type):
            self.autocast = torch.get_autocast_dtype(device.type)

    def watch(self, architecture: Architecture, device: torch.device) -> Undo:
        """A trainer may enter autocast inside the model's forward, so it shows only further in."""
        self.device = device

        def note(_module: torch.nn.Module, _args: object, output: Any) -> None:
            if isinstance(output, torch.Tensor) and output.dtype in (torch.bfloat16, torch.float16):
                self.activations = output.dtype
            self.note_autocast(device)
            # The compiler follows all of the above without adding to its graph. It would notice a removal.
            if not torch.compiler.is_compiling():
                undo()

        def undo() -> None:
            for hook in hooks:
                hook.remove()

        model = architecture.model
        # Some models hold an embedding that they never call, beside those that share its weight.
        embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        hooks = [module.register_forward_hook(note) for module in embeddings or [model]]
        return undo
