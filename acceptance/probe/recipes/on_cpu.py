"""Lets accelerate use DeepSpeed on the CPU, which it otherwise leaves out."""

from typing import Any


def gloo_ranks_as_accelerators(state: Any) -> None:
    """Called with `accelerate.state`."""

    def prepare(*_args: object, **_kwargs: object) -> tuple[str, Any]:
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        return "gloo", state.DistributedType.MULTI_GPU

    state.PartialState._prepare_backend = prepare


def without_shared_memory(comm: Any) -> None:
    """Called with `deepspeed.comm.torch`. That extension is for inference, and slow to compile."""
    comm.build_shm_op = lambda: None
