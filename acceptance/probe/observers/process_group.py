"""Keeps the trainer's process group alive, since a sharded model cannot be analysed without it."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..patching import wrap


class KeptProcessGroup:
    def __init__(self) -> None:
        self._is_asked_to_end = False
        self._undo = wrap(dist, "destroy_process_group", self._defer)

    def _defer(self, destroy: Callable[..., Any], group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            self._is_asked_to_end = True
        else:
            destroy(group)

    def release(self) -> None:
        self._undo()
        if self._is_asked_to_end and dist.is_initialized():
            dist.destroy_process_group()
