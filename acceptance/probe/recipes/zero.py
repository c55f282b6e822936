"""Lets DeepSpeed's ZeRO run on the CPU, and treat a tiny model's tensors as it treats a large model's."""

from collections.abc import Callable
from typing import Any

from ..job import Job
from ..patching import Imports, wrap

INITIAL_SCALE = 2.0**10


def _gloo_ranks_as_accelerators(state: Any) -> None:
    """accelerate otherwise leaves DeepSpeed out on a CPU."""

    def prepare(*_args: object, **_kwargs: object) -> tuple[str, Any]:
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        return "gloo", state.DistributedType.MULTI_GPU

    state.PartialState._prepare_backend = prepare


def _with_bf16(arguments: Any) -> None:
    """transformers asks a GPU whether it has that dtype."""
    arguments.is_torch_bf16_gpu_available = lambda: True


def _without_shared_memory(comm: Any) -> None:
    """That extension is for inference, and slow to compile."""
    comm.build_shm_op = lambda: None


def _partition_small_tensors(config: Any) -> None:
    """Tensors below the threshold would stay whole on every rank."""

    def construct(original: Callable[..., None], settings: Any, *args: Any, **kwargs: Any) -> None:
        original(settings, *args, **kwargs)
        settings.zero_config.param_persistence_threshold = 0

    wrap(config.DeepSpeedConfig, "__init__", construct)


def _with_fp16(accelerator: Any) -> None:
    """DeepSpeed asks for instructions that make it fast, and torch does without them."""
    accelerator.CPU_Accelerator.is_fp16_supported = lambda _self: True


def _start_scale_low(scaling: Any) -> None:
    """From 65536 a healthy run skips its first steps, and a short one would train nothing."""

    def construct(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        scaler.cur_scale = min(scaler.cur_scale, INITIAL_SCALE)

    wrap(scaling.DynamicLossScaler, "__init__", construct)


def prepare_zero(job: Job, imports: Imports) -> None:
    imports.after("deepspeed.runtime.fp16.loss_scaler", _start_scale_low)
    if job.partition_all:
        imports.after("deepspeed.runtime.config", _partition_small_tensors)
    if job.zero_on_cpu:
        imports.after("accelerate.state", _gloo_ranks_as_accelerators)
        imports.after("transformers.training_args", _with_bf16)
        imports.after("deepspeed.comm.torch", _without_shared_memory)
        imports.after("deepspeed.accelerator.cpu_accelerator", _with_fp16)
