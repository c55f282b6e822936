"""Lets KTransformers train without a GPU. Python loads this by itself when its folder is on PYTHONPATH.

It acts once LLaMA-Factory's training code is imported, so launchers and reference processes are left alone.
"""

import sys


def cpu_takes_the_gpus_place():
    import torch
    from accelerate import DistributedType, PartialState
    from kt_kernel.sft.base import BaseSFTMoEWrapper as Experts

    # Moving a result to a GPU copies it out of a buffer that all layers share. With no device, KT clones it.
    for name in ("_return_output", "_return_grads"):
        original = getattr(Experts, name)
        setattr(Experts, name, lambda self, buffer, rows, _device, f=original: f(self, buffer, rows, None))

    # KT insists on FSDP2, which accelerate gives only to ranks that it takes for GPUs.
    def gloo_ranks_as_gpus(*_args):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return "gloo", DistributedType.MULTI_GPU

    PartialState._prepare_backend = gloo_ranks_as_gpus


class OnImport:
    def find_spec(self, name, *_args):
        if name == "kt_kernel.sft.amx":
            import native_experts

            native_experts.fill_gaps(sys.modules["kt_kernel_ext"])
        elif name == "llamafactory.train":
            cpu_takes_the_gpus_place()


sys.meta_path.insert(0, OnImport())
