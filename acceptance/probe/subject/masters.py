"""Finds the fp32 copies that a loop steps in the place of the model's 16-bit tensors."""

import torch

from ..tensors import Values, is_sharded


def _likeness(tensor: torch.Tensor, master: torch.Tensor) -> float:
    """Tensors that start at zero are told apart by their gradients, or else by their order."""
    if tensor.grad is None or master.grad is None:
        return 0.0
    gradients = (tensor.grad.to(master).flatten(), master.grad.flatten())
    return round(float(torch.nn.functional.cosine_similarity(*gradients, dim=0, eps=1e-30)), 2)


def find_masters(tensors: Values, optimized: dict[int, torch.Tensor]) -> Values:
    """Returns them by the names of the model's tensors. `optimized` has the optimizers' own by their ids."""
    own = set(map(id, tensors.values()))
    free = [tensor for key, tensor in optimized.items() if key not in own and tensor.dtype == torch.float32]
    masters = {}
    for name, tensor in tensors.items():
        if not free or not tensor.requires_grad or id(tensor) in optimized:
            continue
        if tensor.element_size() != 2 or is_sharded(tensor):
            continue
        equal = [
            master
            for master in free
            if master.shape == tensor.shape and master.detach().to(tensor).equal(tensor.detach())
        ]
        if equal:
            likenesses = [_likeness(tensor, master) for master in equal]
            masters[name] = equal[likenesses.index(max(likenesses))]
            free = [master for master in free if master is not masters[name]]
    return masters
