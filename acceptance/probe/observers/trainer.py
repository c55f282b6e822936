"""What a transformers Trainer says about itself, and the checkpoint that it is asked for."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import wire
from ..blame import own_work
from ..job import Job
from ..patching import before, wrap
from ..preference import TRL_NAMES

if TYPE_CHECKING:
    from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments


_OF_OPTIMIZER = (
    "optim",
    "optim_args",
    "learning_rate",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
)
_OF_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
SETTINGS = {
    "smoothing": ("label_smoothing_factor",),
    "noise": ("neftune_noise_alpha",),
    "router": ("router_aux_loss_coef",),
    "limit": ("max_length", "max_seq_length"),
}
"""Fields of the job, by the names that a Trainer's arguments have for them."""
_OF_PACKING = ("packing", "packing_strategy", "padding_free")
_OF_CHECKPOINTS = ("save_only_model", "ignore_data_skip")


def _told(trainer: "Trainer", plain: type) -> dict[str, Any]:
    """Before it trains. A subclass may make the optimizer or the schedule in a way of its own."""

    def makes(thing: object, *methods: str) -> bool:
        own = (getattr(type(trainer), method, None) is getattr(plain, method, None) for method in methods)
        return thing is None and all(own)

    both = "create_optimizer_and_scheduler"
    given = trainer.optimizer or getattr(trainer, "optimizer_cls_and_kwargs", None)
    names = [*(name for names in SETTINGS.values() for name in names), *_OF_PACKING, *TRL_NAMES]
    names += _OF_CHECKPOINTS
    names += _OF_OPTIMIZER if makes(given, both, "create_optimizer", "get_decay_parameter_names") else ()
    names += _OF_SCHEDULE if makes(trainer.lr_scheduler, both, "create_scheduler") else ()
    values = {name: getattr(trainer.args, name) for name in names if hasattr(trainer.args, name)}
    return dict(json.loads(json.dumps(values, default=str), parse_constant=lambda _name: None))


class Adam(NamedTuple):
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
        self.told: dict[str, Any] = {}
        self.output: str | None = None
        self.saved_to: str | None = None
        """Where it was last asked to save the model, outside a checkpoint."""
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
            self.told = own_work(_told)(trainer, module.Trainer)
            if self._job.recipe == "script" and self._job.resume_from:
                args, kwargs = (), kwargs | {"resume_from_checkpoint": self._job.resume_from}
            return original(trainer, *args, **kwargs)

        wrap(module.Trainer, "train", train)
        before(module.Trainer, "save_model", self._note_save)
        if hasattr(module.Trainer, "_prepare_inputs"):
            before(module.Trainer, "_prepare_inputs", self._note_inputs)

    def _note_inputs(self, _trainer: object, inputs: Any) -> None:
        self._on_labels(dict(inputs) if isinstance(inputs, Mapping) else None)

    def _note_save(self, trainer: "Trainer", output_dir: Any = None, _internal_call: bool = False) -> None:
        if not _internal_call:
            self.saved_to = str(output_dir or trainer.args.output_dir)

    @own_work
    def _on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", _control: object, **_kwargs: object
    ) -> None:
        self.output = str(args.output_dir)
        self.clip = float(args.max_grad_norm or 0) or None
        self.report = wire.TrainerReport(
            planned_steps=int(state.max_steps),
            first_step=int(state.global_step),
            reported_steps=int(state.global_step),
            epochs=float(state.num_train_epochs if args.max_steps > 0 else args.num_train_epochs),
            whole_epochs=args.max_steps <= 0 and float(args.num_train_epochs).is_integer(),
            drop_last=bool(args.dataloader_drop_last),
            ended=False,
            arguments=self.told,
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
