"""Does what any job needs of the host, with torch alone: a kernel on each device, and an all-reduce.

Usage: torchrun ... control.py DEVICE
"""

import os
import sys
from datetime import timedelta

_PATIENCE = timedelta(seconds=90)
_SIZE = 1024


def _try(kind: str) -> None:
    import torch
    import torch.distributed as dist

    device = torch.device("cpu")
    if kind == "cuda":
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]))
        torch.cuda.init()
        torch.cuda.set_device(device)
    ones = torch.ones(_SIZE, _SIZE, device=device)
    product = ones @ ones
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=_PATIENCE)
    dist.all_reduce(product)
    if not bool((product == _SIZE * dist.get_world_size()).all()):
        raise ArithmeticError("a product and its sum over the ranks came out wrong")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        _try(sys.argv[1])
    except Exception as error:
        said = " ".join(f"{type(error).__name__}: {error}".split())
        print(f"The control failed: {said[:400]}", flush=True)
        os._exit(1)
