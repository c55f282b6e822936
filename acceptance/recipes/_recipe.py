"""What a recipe provides."""

from dataclasses import dataclass, field
from typing import Any

from acceptance.contracts.config import Case, Objective, Overfit, Training
from acceptance.contracts.expected import Condition, Expected, Unknown
from acceptance.contracts.plan import ModelFacts, Settings
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.probe.preference import OBJECTIVES

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Stated:
    settings: Settings
    args: Arguments
    """The case's, over the recipe's defaults."""
    lora: Arguments
    model: ModelFacts | None
    text: bool = False
    """Whether every row is plain text."""
    required: tuple[str, ...] = ()
    reported: Arguments = field(default_factory=dict)
    """What a Trainer said that it was given, once it has run. It never decides which checks apply."""
    rows: int = 0
    has_labels: bool = False
    has_own_dataset: bool = False
    """Whether the rows are those of the trainer's own dataset."""
    mentions: tuple[str, ...] | None = None
    """What the case's own script names. None if that is not known, as in evidence before format 4."""

    def may_name(self, word: str) -> bool:
        return self.mentions is None or word in self.mentions

    def number(self, name: str) -> float:
        """0 if it is not set."""
        value = self.args.get(name)
        return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else 0.0

    def any_of(self, *names: str) -> bool:
        return any(self.args.get(name) for name in names)

    def without(self, names: str, consequence: str) -> Condition:
        return next((Unknown(f"'{n}' {consequence}.") for n in names.split() if self.args.get(n)), True)


@dataclass(frozen=True)
class Vocabulary:
    """Names that a case hands to dataclasses of the trainer."""

    key: str
    given: tuple[str, ...]
    classes: tuple[str, ...]
    """Each as module:name."""
    sources: tuple[str, ...]
    """Patterns of the installed files that declare them."""


class Recipe:
    needs: tuple[str, ...] = ()
    """Each is both a distribution and the module that it installs."""
    entry_modules: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """Of a case, which only recipes that name them take. The first is required if `lacking` is set."""
    lacking = ""
    files: tuple[str, ...] = ()
    """Arguments that may name a JSON file. Planning puts its content in their place."""
    on_answers = (*OBJECTIVES, *ON_ROLLOUTS, "kto")
    """The objectives that plain text will not do for."""

    def validate(self, name: str, case: Case) -> None:
        """Raises UsageError for arguments that the trainer or the probe cannot take."""

    def arguments(self, case: Training) -> Arguments:
        return {}

    def lora(self, case: Training) -> Arguments:
        return {}

    def expect(self, stated: Stated) -> Expected:
        return Expected()

    def checked_by(self, stated: Stated, expected: Expected) -> dict[str, str]:
        """For the names under `args` and `lora` that some check holds the trainer to: that check."""
        return {}

    def vocabularies(self, case: Training) -> list[Vocabulary]:
        return []

    def objective(self, case: Training) -> Objective | None:
        """The case's own, or the one that its arguments choose."""
        return case.objective

    def takes_pairs(self, case: Training) -> bool | None:
        """Whether its rows are preference pairs. None if they may be."""
        return False

    def optional_modules(self, case: Training) -> list[str]:
        """Those that the case's settings call for, and that the config must ask for itself."""
        return []

    def takes_classes(self, case: Training) -> str | None:
        """Returns the classifier's head, if its rows are to have classes."""
        return None

    def why_untrainable(self, stated: Stated) -> tuple[str, str] | None:
        """Returns why the recipe cannot train the case's model, and the fix."""
        return None

    def takes_chats(self, case: Training) -> bool:
        """Whether built-in rows may have several turns, system prompts and any script."""
        return True

    def takes_documents(self, case: Training) -> bool:
        """Whether built-in rows are plain text."""
        return False

    def split_length(self, case: Training) -> int | None:
        """Returns the length of a sequence, if the case states a packing that splits rows."""
        return None

    def takes_images(self, case: Training) -> bool:
        """Whether built-in rows have images, though the case does not ask for them."""
        return False

    def refuses_images(self, case: Training) -> tuple[str, str] | None:
        """Returns why the case cannot train on images, and the fix."""
        if self.objective(case) in (*ON_ROLLOUTS, "kto") or case.head not in (None, "causal"):
            return "they go only with SFT or a preference loss.", "Use rows of text."
        return None

    def has_dataset(self, case: Training) -> bool:
        """Whether its arguments name a dataset of the trainer's own, in the place of the case's rows."""
        return False

    def refuses(self, case: Training, row: dict[str, Any]) -> tuple[str, str] | None:
        """What in a row the trainer would ignore, and the fix."""
        return None

    def batch(self, args: Arguments) -> tuple[int, int]:
        """The rows of a micro-batch, and the micro-batches of a step."""
        return 0, 0

    def for_overfit(self, args: Arguments, overfit: Overfit) -> Arguments:
        return args

    def for_timing(self, args: Arguments, steps: int) -> Arguments:
        return args

    def cuts_rows(self, case: Training) -> bool:
        return False

    def stated_clip(self, case: Training) -> float | None:
        """The clipping limit, if the case states one and does not leave it to the recipe's default."""
        return None

    def partitions_all(self, settings: Settings) -> bool:
        """Whether ZeRO-3 is to partition even the tensors that its default threshold would leave whole."""
        return False

    def trusts_model_code(self, case: Training) -> bool:
        return bool(case.args.get("trust_remote_code"))

    def stores_half(self, settings: Settings) -> bool:
        """Whether a tiny model must be stored in fp16."""
        return False

    def needs_width(self, settings: Settings) -> bool:
        """Whether a tiny model must be wide enough for kernels that work in blocks."""
        return False
