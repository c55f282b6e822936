"""The user's own script. It is held only to what its case states, and to what it offers."""

import math
from dataclasses import replace

from acceptance.contracts.config import Case, Training
from acceptance.contracts.expected import (
    UNSTATED,
    Condition,
    Expected,
    Optimizer,
    Supervision,
    Unknown,
    unless,
)
from acceptance.errors import UsageError
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.probe.preference import OBJECTIVES
from acceptance.probe.recipes.preference_arguments import HELD, preference_from
from acceptance.recipes import _optimizer
from acceptance.recipes._heads import has_classes, stated_head
from acceptance.recipes._hugging_face import CUSTOM, WithArguments
from acceptance.recipes._mentions import ANY_START, CONFIG, STARTS
from acceptance.recipes._methods import OF_PREFERENCE, on_pairs, preference_of
from acceptance.recipes._objectives import on_labelled_answers, on_rollouts
from acceptance.recipes._peft import adapter_of, kind_of
from acceptance.recipes._recipe import Arguments, Stated

_LIMITS = ("max_length", "max_seq_length", "cutoff_len")
_SPLITTING = ("wrapped", "bfd_split", "bfd-requeue")
_ROWS_PACKED_AT_ONCE = 1000  # By the datasets library.
_KEEPING_ROWS_WHOLE = (None, "bfd", "ffd")


def _optimizer_of(stated: Stated) -> Optimizer:
    """A Trainer that makes its own optimizer or schedule is held to its arguments too."""
    args = {name: value for name, value in stated.reported.items() if value is not None}
    if stated.any_of("warmup_steps", "warmup_ratio"):
        args |= {"warmup_steps": 0, "warmup_ratio": 0}
    known = _optimizer.optimizer_of(args | stated.args, usual_groups="optim" in stated.reported)
    return replace(known, rates=dict(stated.settings.rates))


def _supervision(stated: Stated, known: Supervision) -> Supervision:
    """With the names of TRL's SFTConfig. Rows may be split only by a strategy that the case names."""
    args = stated.reported | stated.args
    strategy = args.get("packing_strategy") if args.get("packing") else None
    is_named = "packing_strategy" in stated.args or stated.may_name(str(strategy))
    splits = strategy in _SPLITTING and is_named
    has_template = "template" in stated.settings.offers
    return replace(
        known,
        own_template=True,
        own_lead_in=not has_template,
        splits=splits,
        may_split=any(map(stated.may_name, _SPLITTING)),
        remainders=math.ceil(stated.rows / _ROWS_PACKED_AT_ONCE) if strategy == "wrapped" else 0,
        unknown_packing="" if splits or strategy in _KEEPING_ROWS_WHOLE else str(strategy),
        isolates=bool(args.get("padding_free") or args.get("neat_packing"))
        or strategy not in (None, "wrapped"),
        template="chat" if has_template else "maybe-chat",
    )


def _own_starts(stated: Stated) -> frozenset[str] | Unknown:
    if stated.mentions is None or "init_lora_weights" in stated.lora:
        return UNSTATED
    return frozenset(stated.mentions) & {*STARTS, ANY_START, "init_lora_weights"}


def _own_methods(stated: Stated) -> frozenset[str]:
    return frozenset(word.removeprefix(CONFIG) for word in stated.mentions or () if word.startswith(CONFIG))


def _other_averages(case: Training) -> tuple[str, ...]:
    if case.objective == "batch-mean":
        return ("batch-mean over full windows",)
    # By design, some image-text models have transformers' Trainer average each micro-batch by itself.
    return ("batch-mean",) if "images" in case.offers and case.objective is None else ()


def _under_objective(known: Expected, own: Stated) -> Expected:
    """`own` has the case's arguments without the recipe's defaults."""
    objective = own.settings.objective
    if objective == "kto":
        # TRL keeps one order, since each row's mismatched answer is its neighbour's.
        return replace(on_labelled_answers(known, own), shuffles=False)
    if objective and objective in ON_ROLLOUTS:
        return on_rollouts(known, objective, own)
    if not (objective and objective in OBJECTIVES):
        return known
    if own.args.keys() & set(OF_PREFERENCE):
        return on_pairs(known, objective, preference_of(own, objective))
    return on_pairs(known, objective, preference_from(objective, own.reported | own.args))


class Script(WithArguments):
    entry_modules = ("torch", "transformers")
    keys = ("script", "offers", "sharding", "rates", "lora")
    lacking = "the script recipe needs 'script': a file, -m and a module, or a command, then its arguments."

    def cuts_rows(self, case: Training) -> bool:
        return any(case.args.get(name) for name in _LIMITS)

    def takes_chats(self, case: Training) -> bool:
        return "chat" in case.offers

    def split_length(self, case: Training) -> int | None:
        limits = [limit for name in _LIMITS if type(limit := case.args.get(name)) is int]
        splits = case.args.get("packing") and case.args.get("packing_strategy") in _SPLITTING
        return max(limits) if splits and limits else None

    def takes_images(self, case: Training) -> bool:
        return "images" in case.offers

    def refuses_images(self, case: Training) -> tuple[str, str] | None:
        if "images" not in case.offers:
            return "the script does not offer to take any.", "Add 'images' to 'offers'."
        return super().refuses_images(case)

    def takes_classes(self, case: Training) -> str | None:
        """Built-in rows have classes only on request, since scripts may read `instruction` and `output`."""
        head = stated_head(case)
        # A reward model has a classifier's task type, and rows with no classes.
        may_be_other = case.objective == "custom" and case.head is None
        wants_them = "labels" in case.offers or not (case.data.startswith("builtin") or may_be_other)
        return head if has_classes(head) and wants_them else None

    def validate(self, name: str, case: Case) -> None:
        super().validate(name, case)
        if "labels" in case.offers and not has_classes(stated_head(case)):
            raise UsageError(
                f"cases.{name}.offers: 'labels' is for a classifier.",
                "Set 'head' to sequence-classification or token-classification.",
            )

    def takes_pairs(self, case: Training) -> bool | None:
        is_custom = case.objective == "custom" or case.reference_loss
        return None if is_custom and not case.supervise else super().takes_pairs(case)

    def lora(self, case: Training) -> Arguments:
        return dict(case.lora)

    def expect(self, stated: Stated) -> Expected:
        """Of LLaMA-Factory's names, it knows those that can mean nothing else."""
        settings, given = stated.settings, super().expect(stated)
        known = super().expect(own := replace(stated, args=dict(settings.args)))

        def offers(name: str, what: str) -> Condition:
            reason = f"The script does not offer to {what} ('{name}' is not under 'offers')."
            return unless(name not in settings.offers, reason)

        data = offers("data", "train on the data that it is given")
        router = [
            own.number(n)
            for n in ("router_aux_loss_coef", "moe_aux_loss_coef")
            if own.args.get(n) is not None
        ]
        is_lora = stated.lora and kind_of(stated.lora) == "LORA"
        takes_steps = "max_steps" in (stated.mentions or ())
        takes_epochs = "num_train_epochs" in (stated.mentions or ())
        takes_epochs = takes_epochs and (takes_steps or not stated.may_name("own-end"))
        expected = replace(
            known,
            objective=CUSTOM
            if own.args.get("loss_type") == "dft" and not settings.objective
            else known.objective,
            auxiliary_loss_weight=router[0] if router else UNSTATED,
            other_averages=_other_averages(settings),
            may_sum_over_ranks=True,
            may_train_everything=not (
                {"model", "peft"} & set(settings.offers)
                or stated.lora
                or settings.trains
                or stated.may_name("adapter")
            ),
            kt=stated.any_of("use_kt") or UNSTATED,
            given_model=offers("model", "train the model that it is given"),
            adapter_kind=kind_of(stated.lora) if "peft_type" in stated.lora else UNSTATED,
            adapter=adapter_of(stated.lora, whole=False) if is_lora else UNSTATED,
            saves_peft=offers("peft", "save a peft adapter"),
            given_data=data,
            supervision=data and known.supervision and _supervision(own, known.supervision),
            limit=int(max(map(own.number, _LIMITS))) or UNSTATED,
            shuffles=known.shuffles and "shuffle" in settings.offers,
            seeds=given.seeds,
            epochs=given.epochs,
            ends_with_epochs=given.ends_with_epochs and (known.ends_with_epochs or takes_epochs),
            ends_by_itself=stated.may_name("own-end"),
            steps=given.steps if takes_steps else known.steps,
            given_steps=given.steps or 0,
            own_starts=_own_starts(stated),
            own_methods=_own_methods(stated),
            may_skip_state=frozenset(filter(stated.may_name, ("save_only_model", "ignore_data_skip"))),
            optimizer=_optimizer_of(own),
            offers_resume=offers("resume", "save and resume checkpoints"),
            resumes=given.resumes,
        )
        return _under_objective(expected, own)

    def checked_by(self, stated: Stated, expected: Expected) -> dict[str, str]:
        own = dict.fromkeys(_LIMITS, "data.labels")
        own |= dict.fromkeys(("router_aux_loss_coef", "moe_aux_loss_coef"), "loss.replay")
        own |= dict.fromkeys((*HELD, *OF_PREFERENCE) if expected.preference else (), "loss.replay")
        return super().checked_by(stated, expected) | {f"args.{name}": check for name, check in own.items()}


RECIPE = Script()
