"""Lightning's Trainer and Fabric, under either of their package names."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from .. import wire
from ..blame import own_work
from ..patching import wrap
from . import Watch


def _derives_from(module: torch.nn.Module, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def _plan(trainer: Any) -> wire.TrainerReport | None:
    """Returns None if it has no last step, or if the module steps its optimizers by itself."""
    planned_steps = trainer.estimated_stepping_batches
    if not (trainer.lightning_module.automatic_optimization and 0 < planned_steps < math.inf):
        return None
    epochs = max(trainer.max_epochs or 0, 0)
    takes_every_batch = trainer.limit_train_batches == 1.0 and isinstance(trainer.limit_train_batches, float)
    return wire.TrainerReport(
        planned_steps=int(planned_steps),
        first_step=int(trainer.global_step),
        reported_steps=int(trainer.global_step),
        epochs=float(epochs),
        whole_epochs=bool(epochs) and trainer.max_steps < 0 and takes_every_batch,
        drop_last=bool(getattr(trainer.train_dataloader, "drop_last", False)),
        ended=False,
        arguments={},
        steered=False,
    )


class Lightning(Watch):
    modules = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")

    @staticmethod
    def is_wrapper(module: torch.nn.Module) -> bool:
        """To go through DDP, a Trainer replaces `forward` by a function that calls `training_step`."""
        if _derives_from(module, "LightningModule"):
            return isinstance(vars(module).get("forward"), FunctionType)
        return _derives_from(module, "_FabricModule")

    def attach(self, module: Any) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "on_train_start": self._on_train_start,
            "on_train_batch_end": self._count_steps,
            "on_train_end": self._on_train_end,
        }
        methods = {name: staticmethod(handler) for name, handler in handlers.items()}
        callback = type("Probe", (module.Callback,), methods)

        def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.callbacks.append(callback())
            return original(trainer, *args, **kwargs)

        wrap(module.Trainer, "fit", fit)

    @own_work
    def _on_train_start(self, trainer: Any, _module: object) -> None:
        self.statement.report = _plan(trainer)
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
            self.statement.clip = float(trainer.gradient_clip_val)

    def _count_steps(self, trainer: Any, *_args: object) -> None:
        if self.statement.report:
            self.statement.report.reported_steps = int(trainer.global_step)

    def _on_train_end(self, trainer: Any, _module: object) -> None:
        report = self.statement.report
        if report is None:
            return
        report.reported_steps = int(trainer.global_step)
        report.ended = True
        if trainer.should_stop:  # A callback of the script's has stopped it early.
            report.planned_steps = report.reported_steps
            report.whole_epochs = False


WATCH = Lightning
