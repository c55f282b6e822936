"""Which linear layers "all" should leave out in a family."""

import torch

from ..job import Job
from ..naming import is_idle_for_text, is_read_directly


def _also_routes(module: torch.nn.Module) -> bool:
    """Such a linear layer returns its choice of experts too, which peft's wrapper cannot take."""
    return type(module).__name__.endswith("Router")


def linear_layers(job: Job, model: torch.nn.Module) -> dict[str, bool]:
    """Each but the head, and whether an adapter on it would train."""
    head = model.get_output_embeddings()
    return {
        name: not (is_idle_for_text(name, job.unreached) or is_read_directly(name) or _also_routes(module))
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D") and module is not head
    }
