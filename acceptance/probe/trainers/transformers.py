"""transformers' Trainer, and those built on it. It is also asked for a checkpoint, and to resume one."""

import json
from collections.abc import Callable, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import wire
from ..blame import own_work
from ..encoding import IGNORED
from ..job import Job
from ..patching import before, wrap
from ..recipes.objective_arguments import OF_OBJECTIVES
from ..recipes.preference_arguments import OF_PREFERENCE
from ..subject.batch import Batch
from . import Evaluation, Watch

_OF_OPTIMIZER = ("optim", "optim_args", "learning_rate", "weight_decay")
_OF_ADAM = ("adam_beta1", "adam_beta2", "adam_epsilon")
_OF_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_OF_PACKING = ("packing", "packing_strategy", "padding_free")
_OF_CHECKPOINTS = ("save_only_model", "ignore_data_skip")
_JOB_FIELDS = {
    "label_smoothing_factor": "label_smoothing",
    "neftune_noise_alpha": "neftune_alpha",
    "router_aux_loss_coef": "auxiliary_loss_weight",
    "max_length": "max_length",
    "max_seq_length": "max_length",
}
_INPUTS_OF_THE_LOSS = ("completion_mask", "ref_")
# It leaves the averaging to any model that takes keyword arguments, and only causal models do it.
_AVERAGES = ("batch-sum", "batch-sum over ranks")
_SEED_AT_THE_START = torch.initial_seed()


def _is_seeded() -> bool:
    return bool(torch.initial_seed() != _SEED_AT_THE_START)


def _arguments(trainer: Any, base_class: type, job: Job) -> dict[str, Any]:
    """Reads them before it trains. A subclass may make the optimizer or the schedule in a way of its own."""

    def inherits(*methods: str) -> bool:
        every = ("create_optimizer_and_scheduler", *methods)
        return all(getattr(type(trainer), name, None) is getattr(base_class, name, None) for name in every)

    names = [*_JOB_FIELDS, *_OF_PACKING, *OF_PREFERENCE, *_OF_CHECKPOINTS]
    if job.rewards or job.task == "kto":
        names += sorted(OF_OBJECTIVES)
    given_optimizer = trainer.optimizer or getattr(trainer, "optimizer_cls_and_kwargs", None)
    if given_optimizer is None and inherits("create_optimizer", "get_decay_parameter_names"):
        names += [*_OF_OPTIMIZER, *_OF_ADAM]
    if trainer.lr_scheduler is None and inherits("create_scheduler"):
        names += _OF_SCHEDULE
    values = {name: getattr(trainer.args, name) for name in names if hasattr(trainer.args, name)}
    return dict(json.loads(json.dumps(values, default=str), parse_constant=lambda _name: None))


def _answers(inputs: Mapping[str, Any], side: str) -> list[torch.Tensor]:
    labels = inputs.get(f"{side}_labels")
    if labels is not None:
        return [row[row != IGNORED].cpu() for row in labels]
    rows = zip(inputs[f"{side}_input_ids"], inputs[f"{side}_attention_mask"], strict=True)
    return [ids[mask != 0].cpu() for ids, mask in rows]


def _labels_of_pairs(inputs: Mapping[str, Any], ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor | None:
    """Each sequence ends with its answer, or with as much of it as fits."""
    answers = [*_answers(inputs, "chosen"), *_answers(inputs, "rejected")]
    if len(answers) != len(ids):
        return None
    labels = torch.full_like(ids, IGNORED)
    for row, answer in enumerate(answers):
        places = mask[row].nonzero().flatten()
        for size in range(min(len(answer), len(places)), 0, -1):
            if ids[row, places[-size:]].equal(answer[:size]):
                labels[row, places[-size:]] = answer[:size]
                break
    return labels


def _labels_among(inputs: Mapping[str, Any], batch: Batch) -> torch.Tensor | None:
    """A Trainer with a loss of its own never shows the model the labels."""
    labels = inputs.get("labels", inputs.get("completion_labels"))
    if isinstance(labels, torch.Tensor):
        return labels.to("cpu", copy=True)
    answers = inputs.get("completion_mask")
    if isinstance(answers, torch.Tensor) and answers.shape == batch.ids.shape:
        return batch.ids.masked_fill(answers.cpu() == 0, IGNORED)
    if batch.mask is not None and inputs.keys() >= {"chosen_input_ids", "rejected_input_ids"}:
        return _labels_of_pairs(inputs, batch.ids, batch.mask)
    return None


class Trainer(Watch):
    modules = ("transformers.trainer",)
    _running: Evaluation | None = None
    _ended: Evaluation | None = None
    _was_seeded: bool | None = None

    def attach(self, module: Any) -> None:
        self._module = module
        before(module.Trainer, "__init__", self._note_seed)
        wrap(module.Trainer, "train", self._train)
        before(module.Trainer, "save_model", self._note_save)
        if not hasattr(module.Trainer, "_prepare_inputs"):
            return
        before(module.Trainer, "_prepare_inputs", self._note_inputs)
        if {"rows", "evaluations"} & set(self.job.analyses) and hasattr(module.Trainer, "evaluation_loop"):
            wrap(module.Trainer, "evaluation_loop", self._evaluate)
            before(module.CallbackHandler, "on_evaluate", self._note_metrics)

    def _note_seed(self, *_args: object, **_kwargs: object) -> None:
        self._was_seeded = _is_seeded()

    def _train(self, train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        handlers: dict[str, Callable[..., None]] = {
            "on_train_begin": partial(
                self._on_train_begin, own_work(_arguments)(trainer, self._module.Trainer, self.job)
            ),
            "on_step_end": self._on_step_end,
            "on_log": self._on_log,
            "on_train_end": self._on_train_end,
        }
        methods = {name: staticmethod(handler) for name, handler in handlers.items()}
        trainer.add_callback(type("Probe", (self._module.TrainerCallback,), methods)())
        if self.job.recipe == "script" and self.job.resume_from:
            return train(trainer, **kwargs | {"resume_from_checkpoint": self.job.resume_from})
        return train(trainer, *args, **kwargs)

    def _note_save(self, trainer: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
        if not _internal_call:
            self.statement.saved_to = Path(output_dir or trainer.args.output_dir)

    @own_work
    def _on_train_begin(
        self, arguments: dict[str, Any], args: Any, state: Any, _control: object, **_kwargs: object
    ) -> None:
        statement = self.statement
        statement.output = Path(args.output_dir)
        statement.clip = float(args.max_grad_norm or 0)
        statement.logs_the_norm = True
        statement.averages = _AVERAGES
        for name, job_field in _JOB_FIELDS.items():
            if isinstance(arguments.get(name), int | float):
                statement.settings.setdefault(job_field, arguments[name])
        statement.report = wire.TrainerReport(
            planned_steps=int(state.max_steps),
            first_step=int(state.global_step),
            reported_steps=int(state.global_step),
            epochs=float(state.num_train_epochs if args.max_steps > 0 else args.num_train_epochs),
            whole_epochs=args.max_steps <= 0 and float(args.num_train_epochs).is_integer(),
            drop_last=bool(args.dataloader_drop_last),
            ended=False,
            arguments=arguments,
            steered=True,
            seeded=_is_seeded(),
            seeded_before=self._was_seeded,
        )

    def _on_step_end(self, _args: object, state: Any, control: Any, **_kwargs: object) -> None:
        if self.statement.report:
            self.statement.report.reported_steps = int(state.global_step)
        if state.global_step == self.job.save_step:
            control.should_save = True

    @own_work
    def _on_log(
        self, args: Any, _state: object, _control: object, logs: Any = None, **_kwargs: object
    ) -> None:
        if not logs or "loss" not in logs:
            return
        # A loss that is logged less often is an average over several steps.
        is_of_one_step = args.logging_steps == 1 and args.logging_strategy == "steps"
        loss = float(logs["loss"]) if is_of_one_step else None
        norm = logs.get("grad_norm")
        self.events.logged(loss, None if norm is None else float(norm))

    def _on_train_end(self, _args: object, state: Any, _control: object, **_kwargs: object) -> None:
        if self.statement.report:
            self.statement.report.reported_steps = int(state.global_step)
            self.statement.report.ended = True

    @own_work
    def _note_inputs(self, _trainer: object, inputs: Any) -> None:
        if not isinstance(inputs, Mapping):
            self.statement.labels_of = None
            return
        self.statement.inputs = dict(inputs) if self.job.reference_loss else {}
        self.statement.labels_of = partial(_labels_among, dict(inputs))
        if self._running and "input_ids" in inputs:
            of_the_model = {
                key: value for key, value in inputs.items() if not key.startswith(_INPUTS_OF_THE_LOSS)
            }
            if batch := self.events.batch_of(of_the_model):
                self._running.batches.append(batch)

    def _evaluate(
        self, loop: Callable[..., Any], trainer: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        batch_size = int(trainer.args.eval_batch_size)
        rows = getattr(loader, "dataset", None)
        due = len(rows) if isinstance(rows, Sized) else 0
        if trainer.args.dataloader_drop_last:
            due -= due % (batch_size * trainer.args.world_size)
        keeps_filling = any(kind.__name__ == "Seq2SeqTrainer" for kind in type(trainer).__mro__)
        self._running = Evaluation(int(trainer.state.global_step), due, batch_size, keeps_filling)
        self._ended = self._running
        self.events.evaluating(trainer.model)
        try:
            return loop(trainer, loader, *args, **kwargs)
        finally:
            self._running = None

    @own_work
    def _note_metrics(self, _handler: object, *args: Any, **kwargs: Any) -> None:
        metrics = kwargs.get("metrics", args[3] if args[3:] else {})
        losses = sorted((key for key in metrics if key.endswith("_loss")), key=len)
        if self._ended and losses:
            self._ended.reported = float(metrics[losses[0]])
            self.events.evaluated(self._ended)
        self._ended = None


WATCH = Trainer
