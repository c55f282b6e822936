import gc
import os
import sys
from importlib import import_module

import pytest
import torch
import transformers
from torch.optim import optimizer

# What a rank patches for good, since its process ends with its launch.
PATCHED = [
    (import_module("_frozen_importlib"), "_find_and_load"),
    *((transformers.Trainer, name) for name in ("train", "_prepare_inputs", "evaluation_loop", "save_model")),
    (transformers.trainer_callback.CallbackHandler, "on_evaluate"),
    (torch.nn.Module, "__call__"),
    (torch.nn.Module, "__getstate__"),
    (torch.nn.functional, "cross_entropy"),
    (torch.nn.functional, "nll_loss"),
    (torch.nn.functional, "embedding"),
    (torch.autograd, "backward"),
    (torch.autograd, "grad"),
    (torch, "multinomial"),
    (torch.nn.Module, "named_parameters"),
    (torch.cuda, "is_available"),
    (torch.distributed, "destroy_process_group"),
    (torch.optim.Optimizer, "__init__"),
    (torch.optim.lr_scheduler.LRScheduler, "__init__"),
    *((torch.amp.GradScaler, name) for name in ("__init__", "scale", "step")),
    *((owner, "clip_grad_norm_") for owner in (torch.nn.utils, torch.nn.utils.clip_grad)),
    *((owner, "clip_grad_value_") for owner in (torch.nn.utils, torch.nn.utils.clip_grad)),
    (torch.nn.utils, "clip_grads_with_norm_"),
    (sys, "argv"),
]
PRISTINE = [getattr(owner, name) for owner, name in PATCHED]
VARIABLES = dict(os.environ)


def as_a_new_process():
    for (owner, name), original in zip(PATCHED, PRISTINE, strict=True):
        setattr(owner, name, original)
    optimizer._global_optimizer_pre_hooks.clear()
    optimizer._global_optimizer_post_hooks.clear()
    for name in os.environ.keys() - VARIABLES.keys() - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]
    os.environ.update(VARIABLES)


@pytest.fixture(autouse=True)
def clean_up():
    torch.set_num_threads(1)
    gc.freeze()
    yield
    as_a_new_process()
