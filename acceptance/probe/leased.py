"""Holds a command's ranks to the GPUs and the port that the case was given, whatever its launcher says.

With --num_gpus, the deepspeed command hands out the host's first GPUs, which others may hold.
"""

import os

_GPUS = "CUDA_VISIBLE_DEVICES"
_PORT = "MASTER_PORT"
_GIVEN = "TRAIN_ACCEPTANCE_GIVEN_"


def remember_what_is_given() -> None:
    for name in (_GPUS, _PORT):
        if name in os.environ:
            os.environ.setdefault(_GIVEN + name, os.environ[name])


def keep_to_what_is_given() -> None:
    """Before anything is imported, in a process that the command has started."""
    leased, chosen = os.environ.get(_GIVEN + _GPUS), os.environ.get(_GPUS)
    if leased is not None and (chosen is None or not set(chosen.split(",")) <= {"", *leased.split(",")}):
        os.environ[_GPUS] = leased
    # DeepSpeed's launcher sets CROSS_RANK. It takes port 29500 for every job on the host.
    if "CROSS_RANK" in os.environ and _GIVEN + _PORT in os.environ:
        os.environ[_PORT] = os.environ[_GIVEN + _PORT]
