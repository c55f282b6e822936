"""A healthy library. It brings about what MISHAP names, on rank 1, as a host might."""

import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import torch


def _in_each_layer(action, *, where):
    def hook(module, _args):
        if type(module).__name__.endswith("MLP") and any(
            where in f.filename for f in traceback.extract_stack()
        ):
            action()

    torch.nn.modules.module.register_module_forward_pre_hook(hook)


def _allocate(*_):
    torch.empty(2**60, dtype=torch.uint8)


def probe_out_of_memory():
    _in_each_layer(_allocate, where="/analyses/")


def probe_killed():
    _in_each_layer(lambda: os.kill(os.getpid(), signal.SIGKILL), where="/analyses/")


def probe_fails_while_recording():
    next(module for name, module in sys.modules.items() if name.endswith("probe.stash")).memory_of = _allocate


def silent_load():
    time.sleep(600)


def killed_while_loading():
    os.kill(os.getpid(), signal.SIGKILL)


def model_too_large():
    _allocate()


def gpu_too_small():
    """There is no GPU to fill, so this is the error that torch would raise."""
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def slow_host():
    _in_each_layer(lambda: time.sleep(2), where="")


def no_compiler():
    from triton.runtime.build import compile_module_from_src

    os.environ["PATH"] = ""
    compile_module_from_src("", "launcher")


def slow_compiler():
    def backend(_graph, _inputs):
        time.sleep(600)

    _in_each_layer(lambda: torch.compile(lambda ones: ones + 1, backend=backend)(torch.ones(2)), where="")


def hub_kernels_off():
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(os.environ["TRAIN_ACCEPTANCE_MODEL"], use_kernels=True)


def shared_memory_full():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, 2**24))  # Other users of /dev/shm keep their room.
    torch.zeros(2**23).share_memory_()


def gpu_lost():
    Path(os.environ["STAND_IN_GPUS"]).write_text("i\nx\n")


def arrange():
    name = os.environ.get("MISHAP")
    if name and (os.environ["RANK"] == "1" or name == "gpu-too-small"):
        globals()[name.replace("-", "_")]()
