"""What a run should do, in our words. Its recipe derives it from the case; it is never stored."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from acceptance.contracts.config import Objective, Sharding, Supervise
from acceptance.probe.preference import Preference


@dataclass(frozen=True)
class Unknown:
    """In the place of a value. A check that needs the value does not apply, and gives this reason."""

    reason: str = ""

    def __bool__(self) -> Literal[False]:
        return False


UNSTATED = Unknown("The case does not state it.")
Condition = Literal[True] | Unknown


def unless(condition: object, reason: str) -> Condition:
    return Unknown(reason) if condition else True


@dataclass(frozen=True)
class Supervision:
    prompts: bool = False
    last_answer_only: bool = False
    own_template: bool = False
    """It may end an answer its own way."""
    own_lead_in: bool = False
    """It may teach any of the template's text before an answer."""
    may_cut: bool = False
    """At a length that may not be known."""
    splits: bool = False
    """Whether a row may go on in another sequence."""
    may_split: bool = False
    """Whether the case leaves that to its script, which names a way to."""
    remainders: int = 0
    """How many times an epoch may drop the text that does not fill a last sequence."""
    overwrites_starts: bool = False
    """Whether a start token takes the place of each packed sequence's first token."""
    end_text: str = ""
    """What ends a document, where that is not the tokenizer's end token."""
    unknown_packing: str = ""
    """A packing strategy that may split rows, for all that the case says."""
    isolates: bool = False
    """Whether packed rows must not see each other."""
    template: Literal["plain", "chat", "exported", "maybe-chat", "maybe-exported"] | None = None
    """Ours, the model's, or the one that the trainer saves. With `maybe-`, only if rows have its words."""
    template_name: str = ""
    """If the case picks one of the trainer's."""

    @property
    def name(self) -> Supervise:
        return "all" if self.prompts else "last-answer" if self.last_answer_only else "answers"


@dataclass(frozen=True)
class Adapter:
    """None is for what is not stated. Modules are named as peft names them: by their ends, or by a regex."""

    rank: int | None = None
    alpha: float | None = None
    stabilised: bool | None = False
    dropout: float | None = None
    targets: list[str] | str | None = None
    """A string is `all-linear`, or a regex."""
    excluded: list[str] | str = ""
    parameters: list[str] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)
    layer_lists: list[str] = field(default_factory=list)
    ranks: dict[str, int] = field(default_factory=dict)
    alphas: dict[str, float] = field(default_factory=dict)
    copies: list[str] | None = None
    """Modules that are trained whole."""
    dora: bool | None = None
    starts_at_zero: bool | None = None
    ties: bool = False
    """Whether the embedding and the head may follow each other."""

    def scalings(self, rank: int, alpha: float) -> list[float]:
        ways = (False, True) if self.stabilised is None else (self.stabilised,)
        return [alpha / (math.sqrt(rank) if stabilised else rank) for stabilised in ways]


@dataclass(frozen=True)
class Weights:
    """Which of the model's own are trained. With nothing set, all are."""

    patterns: list[str] = field(default_factory=list)
    layers: int = 0
    """The last so many, or if it is negative the first."""
    parts: list[str] = field(default_factory=list)
    """Set if only these modules of those layers are."""


@dataclass(frozen=True)
class Schedule:
    shape: str
    warm_up_steps: int = 0
    warm_up_share: float = 0
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Optimizer:
    """None is for what is not stated."""

    name: str | None = None
    rule: str = ""
    """Its name, without the words that only choose a kernel."""
    formula: str | None = None
    """The name of the one that its updates follow."""
    rate: float | None = None
    """At the schedule's peak, as are `rates`."""
    rates: dict[str, float] = field(default_factory=dict)
    """By glob. The first that matches a tensor's name holds."""
    optional_rates: bool = False
    """Whether a glob may match no tensor."""
    schedule: Schedule | None = None
    betas: tuple[float | None, float | None] = (None, None)
    epsilon: float | None = None
    weight_decay: float | None = None
    usual_groups: bool = False
    """Whether all tensors but those of `rates` share the rate, and biases and norms do not decay."""


@dataclass(frozen=True)
class Expected:
    # What is computed.
    task: str | Unknown = "sft"
    """The probe's module of that name says what a batch means."""
    objective: Objective | Unknown = "token-mean"
    other_averages: tuple[str, ...] = ()
    """Ways of averaging a step's loss that are as right as the objective's own."""
    objective_is_a_guess: bool = False
    """Whether a loss that turns out to be another is no fault, and only remains unjudged."""
    label_smoothing: float | Unknown = UNSTATED
    neftune_alpha: float | Unknown = UNSTATED
    auxiliary_loss_weight: float | Unknown = UNSTATED
    """The weight of the load-balancing loss."""
    preference: Preference | Unknown = UNSTATED
    loss_settings: dict[str, Any] = field(default_factory=dict)
    """Those of GRPO, RLOO or KTO that the case states."""
    unknown_setting: str = ""
    """The setting that makes it a loss which is not recomputed."""
    may_sum_over_ranks: bool = False
    true_gradient: Condition = True
    dtypes: tuple[str, ...] | Unknown = UNSTATED
    without_bf16_autocast: bool = False
    without_packing: bool = False
    """Each says that the case switches it off."""
    seeds_the_adapter: bool = False
    sharding: Sharding | Unknown = UNSTATED
    kt: bool | Unknown = UNSTATED
    checkpointing: bool = False
    deterministic: Condition = UNSTATED
    """In training mode too."""

    # The model and the adapter.
    head: str = "causal"
    decodes: Condition = True
    """Whether it predicts each token from those before it."""
    causal_head: Condition = True
    given_model: Condition = True
    unreached: list[str] = field(default_factory=list)
    """Patterns of the modules that the loss gives no gradient."""
    image_parts: dict[str, bool] = field(default_factory=dict)
    """Where images flow: whether the tower and the projector, by their roles, are trained as the rest is."""
    may_train_everything: bool = False
    """Whether the case says nothing of an adapter, on a model of the script's own."""
    unquantised: Condition = True
    quantised_on_loading: bool = False
    bits: int | Unknown = UNSTATED
    """To which bitsandbytes quantises it."""
    keeps_the_base: Condition = True
    """Whether the adapter's initialisation leaves the frozen weights as they are."""
    base_as_stored: Condition = True
    model_as_stored: Condition = True
    layers_as_stored: Condition = True
    starts_as_stored: Condition = True
    weights: Weights | Unknown = UNSTATED
    """Set if the model's own are trained, and no adapter."""
    adapter_kind: str | Unknown = UNSTATED
    """As peft names it."""
    adapter: Adapter | Unknown = UNSTATED
    """Of LoRA."""
    own_starts: frozenset[str] | Unknown = UNSTATED
    """Where a script picks the adapter's initialisation: those that its text names."""
    own_methods: frozenset[str] = frozenset()
    """The kinds of adapter and of quantisation that a script's text names, by their config classes."""
    saves_peft: Condition = True
    mergeable: Condition = True

    # The data.
    given_data: Condition = True
    supervision: Supervision | Unknown = UNSTATED
    image_pixels: tuple[int, int] | None = None
    """The trainer scales each image to an area between these, before the processor gets it."""
    prompt_template: bool = False
    """Whether the prompts of rollouts must be in the model's template."""
    every_row: Condition = True
    limit: int | Unknown = UNSTATED
    """The most tokens in a sequence."""
    rows_used: int = 0
    """Set if only the first rows are."""
    held_out: float = 0
    """For validation: a number of rows, or below 1 a share."""
    evaluates: bool | Unknown = UNSTATED
    evaluates_holdout: bool = False
    """Whether on all of the held-out rows that it is given."""
    must_evaluate_by: float = math.inf
    """A step."""
    may_evaluate: Condition = True
    batch_size: int | Unknown = UNSTATED
    shuffles: bool = False
    seeds: tuple[Any, ...] = ()
    packs: bool = False
    deals_rows_in_order: bool = False
    """Whether a step's rows follow from the seed alone, however they are split."""
    drops_last: bool | Unknown = UNSTATED
    full_windows: bool = False
    """Whether there is enough data for a step to take all its micro-batches."""
    may_join_rows: bool = True
    """Whether a micro-batch may reach the model as one sequence."""

    # The steps.
    steps: int | Unknown = UNSTATED
    epochs: float = 0
    ends_with_epochs: bool = False
    ends_by_itself: bool = True
    """Whether the case's own text may end training within an epoch, at a step that is not stated."""
    given_steps: int = 0
    """The number of steps that a script is handed, whether it takes it or not."""
    accumulation: int | Unknown = UNSTATED
    clip: float | Unknown = UNSTATED
    learns: Condition = True
    learnable: Condition = True
    warms_up: bool | Unknown = UNSTATED
    optimizer: Optimizer = Optimizer()
    adam: bool = False
    is_usual_adam: bool = False
    """With no rules of its own for some tensors."""
    reports_steps: bool = False
    logs_losses: bool = False
    checkpoints: Condition = True
    offers_resume: Condition = True
    """Without it, only a Trainer is resumed, which the probe can steer."""
    may_skip_state: frozenset[str] = frozenset()
    """Arguments that leave something out of a resume, and that a script's text names."""
    resumes: Condition = True
    resumes_data: Condition = True

    # What follows from the case, whatever its recipe.
    several_ranks: Condition = True
    whole_sequences: Condition = True
    single_answers: Condition = True
    has_baseline: Condition = True
    has_twins: Condition = True
    checked_by: dict[str, str | None] = field(default_factory=dict)
    """Each setting that the case states, and the check that holds the trainer to it."""

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.preference else 1

    @property
    def has_positive_loss(self) -> bool:
        """Whether every step has a loss above zero, and a gradient."""
        return self.task in ("sft", "pairs", "kto")

    @property
    def classifies(self) -> bool:
        return self.head.endswith("classification")

    @property
    def uses_zero(self) -> bool:
        return str(self.sharding).startswith("zero")
