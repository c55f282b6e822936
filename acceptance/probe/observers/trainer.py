"""What a transformers Trainer says about itself, and the checkpoint that it is asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import wire
from ..blame import own_work
from ..job import Job
from ..patching import before, wrap

if TYPE_CHECKING:
    from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments


class Adam(NamedTuple):
    """By the names that TrainingArguments gives them."""

    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float


class TrainerWatch:
    def __init__(
        self, job: Job, on_log: Callable[[float | None, float | None], None], on_labels: Callable[[Any], None]
    ) -> None:
        self.report: wire.TrainerReport | None = None
        self.clip: float | None = None
        self.adam: Adam | None = None
        self._job, self._on_log, self._on_labels = job, on_log, on_labels

    def attach(self, module: Any) -> None:
        """Called with `transformers.trainer`, if and when the job imports it."""
        events: dict[str, Callable[..., None]] = {
            "on_train_begin": self._on_train_begin,
            "on_step_end": self._on_step_end,
            "on_log": self._on_logs,
            "on_train_end": self._on_train_end,
        }
        callback = type("Probe", (module.TrainerCallback,), {k: staticmethod(v) for k, v in events.items()})

        def train(original: Callable[..., Any], trainer: "Trainer", *args: Any, **kwargs: Any) -> Any:
            trainer.add_callback(callback())
            if self._job.recipe == "script" and self._job.resume_from:
                args, kwargs = (), kwargs | {"resume_from_checkpoint": self._job.resume_from}
            return original(trainer, *args, **kwargs)

        wrap(module.Trainer, "train", train)
        if hasattr(module.Trainer, "_prepare_inputs"):
            before(module.Trainer, "_prepare_inputs", self._note_inputs)

    def _note_inputs(self, _trainer: object, inputs: Any) -> None:
        # With label smoothing or a custom loss, the model is never shown the labels.
        self._on_labels(inputs.get("labels") if hasattr(inputs, "get") else None)

    @own_work
    def _on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", _control: object, **_kwargs: object
    ) -> None:
        self.clip = float(args.max_grad_norm or 0) or None
        if getattr(args.optim, "value", args.optim) in ("adamw_torch", "adamw_torch_fused"):
            self.adam = Adam(*(float(self._job.args.get(key, getattr(args, key))) for key in Adam._fields))
        self.report = wire.TrainerReport(
            planned_steps=int(state.max_steps),
            first_step=int(state.global_step),
            reported_steps=int(state.global_step),
            epochs=float(state.num_train_epochs if args.max_steps > 0 else args.num_train_epochs),
            whole_epochs=args.max_steps <= 0 and float(args.num_train_epochs).is_integer(),
            drop_last=bool(args.dataloader_drop_last),
            ended=False,
        )

    def _on_step_end(
        self, _args: object, state: "TrainerState", control: "TrainerControl", **_kwargs: object
    ) -> None:
        if self.report:
            self.report.reported_steps = int(state.global_step)
        if state.global_step == self._job.save_step:
            control.should_save = True

    @own_work
    def _on_logs(
        self, args: "TrainingArguments", _state: object, _control: object, logs: Any = None, **_kwargs: object
    ) -> None:
        if logs and "loss" in logs:
            # A loss that is logged less often is an average over several steps.
            loss = (
                float(logs["loss"]) if args.logging_steps == 1 and args.logging_strategy == "steps" else None
            )
            reported = logs.get("grad_norm")
            self._on_log(loss, None if reported is None else float(reported))

    def _on_train_end(
        self, _args: object, state: "TrainerState", _control: object, **_kwargs: object
    ) -> None:
        if self.report:
            self.report.reported_steps, self.report.ended = int(state.global_step), True
