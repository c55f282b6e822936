"""Records a Trainer's evaluations: the batches, the adapter that it had, and the loss that it reported."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..blame import own_work
from ..patching import before, wrap
from ..stash import Stash
from .batches import Batch, batch_of, token_ids
from .labels import announced

if TYPE_CHECKING:
    from transformers import Trainer

_KEPT = 3
_OF_LOSS = ("completion_mask", "ref_")


@dataclass
class Evaluation:
    step: int
    due: int
    batch_size: int
    batches: list[Batch] = field(default_factory=list)
    reported: float | None = None
    values: Stash | None = None
    """None before the first update."""
    keeps_filling: bool = False
    """Whether each batch counts as a full one, as it does on purpose in a Seq2SeqTrainer."""


class Evaluations:
    """Keeps the first ones and the latest."""

    def __init__(self, adapter: Callable[[], Stash | None]) -> None:
        self.kept: list[Evaluation] = []
        self._adapter = adapter
        self._running: Evaluation | None = None
        self._ended: Evaluation | None = None

    def attach(self, module: Any) -> None:
        if hasattr(module.Trainer, "evaluation_loop") and hasattr(module.Trainer, "_prepare_inputs"):
            wrap(module.Trainer, "evaluation_loop", self._loop)
            before(module.Trainer, "_prepare_inputs", self._note_inputs)
            before(module.CallbackHandler, "on_evaluate", self._note_metrics)

    def _loop(
        self, loop: Callable[..., Any], trainer: "Trainer", loader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        size, rows = int(trainer.args.eval_batch_size), getattr(loader, "dataset", None)
        due = len(rows) if isinstance(rows, Sized) else 0
        due -= due % (size * trainer.args.world_size) if trainer.args.dataloader_drop_last else 0
        self._running = self._ended = Evaluation(int(trainer.state.global_step), due, size)
        self._running.keeps_filling = any(kind.__name__ == "Seq2SeqTrainer" for kind in type(trainer).__mro__)
        try:
            return loop(trainer, loader, *args, **kwargs)
        finally:
            self._running = None

    @own_work
    def _note_inputs(self, _trainer: object, inputs: Any) -> None:
        if self._running and isinstance(inputs, Mapping) and (ids := token_ids((), dict(inputs))) is not None:
            batch = batch_of(
                ids, (), {key: one for key, one in inputs.items() if not key.startswith(_OF_LOSS)}
            )
            batch.labels = announced(inputs, batch.ids, batch.mask)
            self._running.batches.append(batch)

    @own_work
    def _note_metrics(self, _handler: object, *args: Any, **kwargs: Any) -> None:
        metrics, ended, self._ended = kwargs.get("metrics", args[3] if args[3:] else {}), self._ended, None
        losses = sorted((key for key in metrics if key.endswith("_loss")), key=len)
        if ended and losses:
            ended.reported, ended.values = float(metrics[losses[0]]), self._adapter()
            if len(self.kept) == _KEPT and (outdated := self.kept.pop().values):
                outdated.discard()
            self.kept.append(ended)
