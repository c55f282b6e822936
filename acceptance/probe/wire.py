"""rank-N.json: what the probe saw inside one rank. Facts only; every list of tensors is bounded.

The probe fills in these dataclasses. contracts/rank.py makes its models, and so the schema, from them.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_options):
        return lambda kind: kind


Number = float
EvidenceFormat = Literal[1, 3, 4, 5]
"""That of run.json, launch.json and the rank files. A later one only adds fields."""
Sharding = Literal["replicated", "fsdp2", "zero1", "zero2", "zero3"]
RecordedRole = Literal[
    "bias-or-norm",
    "idle-for-text",
    "image-tower",
    "lora-a",
    "matrix",
    "new-head",
    "optional-target",
    "projector",
    "read-directly",
    "two-projections",
]
"""What a tensor or a module is for. subject/roles.py has the rule."""


@dataclass_transform(kw_only_default=True)
class Fact:
    """Each subclass is a dataclass, whose instances get their own copy of a default."""

    declared: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.declared = dict(vars(cls))
        for name in cls.__annotations__:
            if isinstance(default := vars(cls).get(name), list | dict | Fact):
                setattr(cls, name, field(default_factory=partial(deepcopy, default)))
        dataclass(kw_only=True)(cls)


class Names(Fact):
    """How many things share a property, and the first few of them."""

    count: int = 0
    first: list[str] = []


class Group(Fact):
    size: int
    rank: int
    backend: str


class Device(Fact):
    type: str
    uuid: str | None = None


class Adapted(Fact):
    """LoRA layers with the same settings."""

    modules: list[str]
    """Folded, as in `layers.{0-3,7}.q_proj`."""
    rank: int
    scaling: Number
    dropout: Number
    dora: bool
    fused: bool
    """Whether they adapt a bare parameter, such as fused experts. Its name then follows the module's."""


class Placement(Fact):
    """Where the active adapter is. All lists of names are folded."""

    adapted: list[Adapted]
    bare: list[str]
    """Linear layers and embeddings without it."""
    ends: list[str]
    """The embeddings and the head, with it or not."""
    copies: list[str]
    """Modules that are trained whole."""
    started: bool
    """Whether it changed anything before the first update."""
    bare_experts: list[str] | None = None
    """Parameters of fused experts without it."""
    fused_layers: dict[str, list[str]] | None = None
    """By the last name of each bare parameter that it adapts: the linear layers that this stands for."""


class OptimizerGroup(Fact):
    """As at the first update. Groups with the same settings count as one."""

    tensors: list[str]
    """Folded."""
    optimizer: str
    peak: Number | None
    """The rate that a scheduler multiplies, if there is one."""
    betas: list[Number]
    epsilon: Number | None
    weight_decay: Number | None


class Lora(Fact):
    """The distinct values found on the LoRA layers."""

    ranks: list[int]
    scalings: list[Number]
    dropouts: list[Number]
    untargeted: list[str]
    """Last name parts of the linear layers that have no adapter."""


class Weights(Fact):
    """Where the model's own weights are trained, and no adapter. The lists of names are folded."""

    trained: list[str]
    frozen: list[str]
    unsampled: int
    """How many of the trained tensors are not followed step by step."""
    untied: bool
    """Whether the head is apart from the embedding, though the files have one weight for both."""


class Setup(Fact):
    group: Group | None
    device: Device
    sharding: Sharding
    dtype: str
    """The autocast dtype, or without autocast that of the frozen weights."""
    tf32: bool
    checkpointing: bool
    lora: Lora | None
    kt_layers: int
    kt_variant: str | None
    adapter_tensors: int
    external_tensors: int
    """Adapter tensors that live outside the module tree, or under KT's management."""
    placement: Placement | None = None
    groups: list[OptimizerGroup] | None = None
    weights: Weights | None = None
    adapter_kind: str | None = None
    """peft's name for it."""
    quantised_bits: int | None = None
    """Of the layers that bitsandbytes has quantised."""
    initialisation: str | None = None
    """The one that the adapter's config names, in lower case."""
    persistent_tensors: int | None = None
    """Under ZeRO-3: how many tensors stay whole on every rank between their uses."""
    roles: dict[RecordedRole, list[str]] | None = None
    """The folded names that have each role, among all those that are listed here."""
    autocast: bool | None = None
    """Whether `dtype` is that of autocast."""


class TrainerReport(Fact):
    """What a trainer said about itself."""

    planned_steps: int
    first_step: int
    reported_steps: int
    epochs: Number
    whole_epochs: bool
    drop_last: bool
    ended: bool
    arguments: dict[str, Any] | None = None
    """Some that it was given. Those of the optimizer and the schedule, only if it made them itself."""
    steered: bool | None = None
    """Whether the probe can make it save and resume, and sees its evaluations."""
    seeded: bool | None = None
    """For one that seeds torch's generator: whether that had another seed than at the process's start."""
    seeded_before: bool | None = None
    """The same as it was given its model, whose adapter had been drawn by then."""


class Step(Fact):
    """One window of micro-batches, up to the optimizer's step."""

    number: int
    batch_sizes: list[int]
    model_losses: list[Number]
    backward_losses: list[Number]
    """The values that backward was called on, without an fp16 scaler's factor."""
    batches_digest: str
    skipped_at_scale: Number | None = None
    """Set when an fp16 scaler withheld the update."""
    learning_rate: Number = 0
    initial_rate: Number = 0
    """The rate that a schedule starts from, if there is one."""
    rates: list[Number] | None = None
    """Of each of the optimizer's groups."""
    clip: Number | None = None
    grad_norm: Number = 0
    layer_norms: dict[str, Number] = {}
    grad_digest: str = ""
    nonzero_gradients: int = 0
    """How many elements had one."""
    update_norm: Number | None = None
    replicated_digest: str | None = None
    """Of the adapter tensors in the module tree, after the update."""
    logged_loss: Number | None = None
    reported_norm: Number | None = None
    norm_before_clipping: Number | None = None
    """As the probe saw it, whether the trainer reports it or not."""


class TensorDump(Fact):
    shape: list[int]
    dtype: str
    non_finite: int
    largest: Number
    sample: list[Number]


class NonFinite(Fact):
    step: int
    where: Literal["loss", "gradient"]
    value: Number
    module: str | None = None
    """The first module that produced a non-finite value on this rank."""
    direction: Literal["forward", "backward"] | None = None
    inputs: list[TensorDump] = []
    tensors: Names = Names()


class Usage(Fact):
    ran: dict[str, str]
    """For each candidate whose code ran outside an import: the first function."""
    exercised: dict[str, str]
    libraries: list[str]
    origins: dict[str, str]
    changed: list[str] = []
    """Of the functions that differ from the last release's, those that ran outside an import."""


class Saved(Fact):
    files: list[str]
    compared: int
    missing: Names
    misshapen: Names
    different: Names
    has_config: bool
    folder: str | None = None
    """Within the output, if they are not at its top."""
    uncompared: int | None = None
    """How many trained tensors have no counterpart by name in the model's files, or are not saved as such."""


class Idle(Fact):
    """Adapter tensors, or experts within fused ones, to which something never happened."""

    tensors: Names
    experts: Names
    influence: Number = 0
    """The largest change in a step's loss when those experts are disturbed."""
    noise: Number = 0
    """The same change when nothing is disturbed."""
    all_disturbed: bool = False
    """Before format 4: whether `tensors` were disturbed along with the experts."""


class TensorError(Fact):
    name: str
    error: Number


class Update(TensorError):
    """The tensor whose change in a step was furthest from the one that its optimizer's formula gives."""

    step: int
    rule: str | None = None
    """The formula's name. Without one, it is AdamW."""


class Coverage(Fact):
    units: int
    unused: int
    no_gradient: Idle
    unmoved: Idle
    updates: list[Update] = []
    unreached: int | None = None
    """How many tensors are in parts of the model that text does not pass through."""
    waiting: int | None = None
    """How many can have no gradient until a factor that starts at zero has moved, in a run of one update."""
    without_formula: int | None = None
    """How many tensors' updates were not redone, or had too much rounding to be judged."""
    coarse: int | None = None
    """How many have 16 bits and no fp32 master, so that rounding hides a small update."""
    rounded_away: int | None = None
    """How many did not move, because their formula's every change is too small to be stored."""


class Margins(Fact):
    """Of a loss whose terms cancel, and are clipped."""

    size: Number
    """What the loss would be if they did not cancel."""
    uncertainty: Number
    """The relative error that rounding alone may cause, by taking a ratio across its limit."""
    clipped: int
    """How many ratios were clipped."""
    reinforce: Number | None = None
    """The loss as REINFORCE writes it, for a loop that may."""


class Replay(Fact):
    step: int
    losses: dict[str, Number]
    """The loss under each objective, recomputed from logits over all ranks."""
    tokens: int
    grad_error: Number
    grad_norm: Number
    """Of the reference, before clipping."""
    worst: list[TensorError]
    external: int = 0
    """How many of the compared tensors KT manages."""
    terms: dict[str, Number] | None = None
    """Beside cross-entropy: the label smoothing, the noise, and the router's part of the loss."""
    mistakes: dict[str, Number] | None = None
    """The loss that each of some common mistakes would give."""
    objective: str | None = None
    """The key of `losses` that the gradient was compared under."""
    margins: Margins | None = None


class Slope(Fact):
    layer: str
    direction: Literal["gradient", "balanced", "random"]
    errors: list[Number]
    """(measured - predicted) / expected size, from the smallest step to the largest."""


class Base(Fact):
    tensors: int
    sampled: bool
    compared: int
    unmatched: Names
    different: Names
    changed: Names
    trained: Names
    digest: str
    """Of the frozen tensors that are not sharded."""
    rewritten: int | None = None
    """How many equal the files only with the initial adapter added."""
    incomparable: int | None = None
    """How many are quantised, or belong to an adapter that is not active."""


class Sync(Fact):
    layers: dict[str, str]
    """Digests of the final replicated adapter tensors."""


class Reading(Fact):
    """More on the rows. Whether a finding is a fault may depend on what is to be supervised."""

    limit: int | None
    too_long: list[int]
    """The rows of the data that may not fit it."""
    evaluated: list[int]
    """The rows of the data that were evaluated."""
    rendered: int
    """How many rows were compared with a template's rendering."""
    found: dict[str, Names]
    """Each finding of the kinds in READINGS."""
    unpaired: Names | None = None
    """Of preference data: micro-batches whose sequences are not its pairs."""
    unevaluated: list[int] | None = None
    """The held-out rows that fit the limit, and that this rank did not evaluate."""
    mislabelled: Names | None = None
    """Of rows with classes: those that reached the model with another class."""


READINGS = (
    *("altered", "misrendered", "doubled", "overlong", "unsupervised", "held_out", "unsupervised_prompts"),
    *("unsupervised_last_answers", "supervised_history", "supervised_unweighted"),
)


class Rounds(Fact):
    """A round is one micro-batch on each data-parallel group."""

    most_tokens: int
    shared: int
    """How many sequences stood on several groups in the same round."""


class Documents(Fact):
    """Where packing splits rows: what became of the data's tokens, over all ranks and the whole run."""

    times: dict[int, int]
    """How many tokens were seen that many times."""
    doubtful: int
    """How many of the sequences' tokens stand in several places of the data, of which one was guessed."""
    limit: int
    """The length of a sequence."""
    rounds: Rounds
    unseen: list[int]
    """The length of each document of which nothing was seen, the longest first."""
    cut: Names
    """Documents of which only some tokens were seen."""
    gaps: Names
    """Those that lack tokens between two seen ones, and not whole sequences of them."""
    unterminated: Names
    unexplained: Names
    """These two are micro-batches with a sequence that is not made of pieces of documents."""


class Rows(Fact):
    """The data rows behind this rank's batches, and how they were labelled."""

    batches: list[list[int]]
    """For each micro-batch, indexes into the data; -1 for a row that cannot be told from others."""
    alike: dict[int, int] = {}
    """For a row that is repeated: how many rows it stands for."""
    sequences: int
    unrecognised: Names
    unlabelled: int
    misaligned: Names
    supervised_prompts: Names
    supervised_padding: Names
    unsupervised_answers: Names
    unsupervised_endings: Names
    truncated: Names
    supervised_lead_ins: Names = Names()
    """Rows in which the template's text just before an answer is supervised."""
    unterminated: Names = Names()
    """Rows whose last answer is not followed by the end token."""
    hidden_text: Names = Names()
    """Micro-batches whose attention mask hides more than padding."""
    attended_padding: Names = Names()
    """Micro-batches in which the text can see padding."""
    misnumbered: Names = Names()
    """Micro-batches whose position ids do not count up through an answer."""
    reading: Reading | None = None
    unsupervised_text: Names | None = None
    """Where packing splits plain text: micro-batches in which some of it is not supervised."""
    documents: Documents | None = None


IMAGE_FINDINGS = ("misprocessed", "other_pixels", "miscounted", "supervised", "mistyped", "misplaced")


class Images(Fact):
    """The images in this rank's batches, of the steps that are kept."""

    rows: int
    """How many rows with images were compared with the processor's pixels."""
    unknown: int
    """How many micro-batches were not, since some row in them could not be told from others."""
    has_formula: bool
    """Whether the processor itself was compared with a formula."""
    found: dict[str, Names]
    """Each finding of the kinds in IMAGE_FINDINGS."""


class ImageReach(Fact):
    """How far logits move when one of two rows gets another image."""

    own: Number
    """Those after it, in its row."""
    other: Number
    """Those before it, and those of the other row."""


ROLLOUT_FINDINGS = (
    *("not_sampled", "unrecognised", "misrendered", "learnt_prompts", "wrong_groups", "wrong_lengths"),
    *("learnt_beyond_the_end", "learnt_truncated", "hidden_text", "attended_padding", "wrong_repeats"),
    "repeated_prompts",
)


class Rollouts(Fact):
    """The completions that a policy was trained on. The counts are over all ranks."""

    completions: int
    groups: int
    saw_sampling: bool
    """False if they came from elsewhere, such as an inference server."""
    steps_with_advantage: int
    lengths: int
    """How many different ones the completions have."""
    round_starts: list[int]
    """The steps that begin with a round of sampling."""
    moved: int
    """How many of this rank's sequences left padding has put at other positions than they were sampled at."""
    sampling_error: Number | None = None
    """How far the sampler's log-probabilities are from the policy's, where the two can be compared."""
    found: dict[str, Names]
    """Each finding of the kinds in ROLLOUT_FINDINGS."""


class Losses(Fact):
    """A token-weighted loss over all ranks, with the initial adapter and with the trained one."""

    before: Number
    after: Number
    tokens: int


class Holdout(Losses):
    rows: int
    forward_passes: int


class Overfit(Losses):
    frozen: dict[str, int]
    """How many tensors each pattern froze."""


class Evaluation(Fact):
    step: int
    reported: Number
    losses: dict[str, Number]
    """Recomputed over all ranks, under each way of averaging."""
    sequences: int
    """How many were evaluated."""
    due: int
    """How many the trainer's evaluation data has, less a last batch that it may drop."""


class TrainingState(Fact):
    """Digests of all that a checkpoint must carry, taken before the step after `step`."""

    step: int
    parts: dict[str, str]
    next_gradient: str
    next_sketch: list[Number] | None = None
    """Random sums of that gradient's elements, from which its distance to another can be told."""


class Reload(Fact):
    """Relative errors of logits, measured in a new process."""

    trainer_modules: list[str]
    reference_error: Number
    effect: Number
    """How far training moved the logits."""
    scalings: list[Number] | None = None
    """Those of the reloaded LoRA layers."""
    reloaded_effect: Number | None = None
    reload_error: Number | None = None
    merged_effect: Number | None = None
    merge_error: Number | None = None
    streamed: bool = False
    """Whether the model was read a layer at a time."""
    own_start: str | None = None
    """The initialisation, if it is meant to change the logits before training."""


class Deviation(Fact):
    """A relative error against the reference layer in fp32."""

    module: str
    """Within the layer; empty for the layer's own code."""
    what: Literal["output", "input", "tensor", "weight", "link"]
    error: Number
    noise: Number
    """The same error, for the reference layer in the dtype of training."""
    rank: int | None = None


class Part(Fact):
    """The embedding, one layer, the head, or the links between the layers."""

    name: str
    reason: str | None = None
    """Why it could not be rebuilt."""
    adrift: bool = False
    """Whether some tokens took other experts, through a router whose ties cannot be followed."""
    forward: list[Deviation]
    backward: list[Deviation]


class Layers(Fact):
    source: Literal["formulas", "model code"]
    dtype: Literal["fp32", "fp16", "bf16"]
    parts: list[Part]
    disorder: str | None = None
    """How the order in which the layers ran differs from the reference model's."""
    uncovered: Names
    """Trained tensors of no known kind, which were put back to their start."""
    trainer_modules: list[str]
    depth: int | None = None
    """How many layers the model has."""


class Unit(Fact):
    """A trained tensor, or several that are sketched as one."""

    name: str
    layer: str
    size: int
    rounding: Number
    """The largest relative error of storing a value in its dtype."""


ROW_HASHES = 2**48


class RowSet(Fact):
    """The rows that a rank trained on in one step. Each hash is a sum over them, modulo 2^48."""

    count: int
    tokens: int
    targets: int


class TracedStep(Fact):
    """For each unit, or after the first steps for all as one: a norm, and then sums under random signs."""

    number: int
    rows: RowSet
    gradient: list[list[Number]]
    """As the optimizer was given it."""
    update: list[list[Number]]


class Trace(Fact):
    """What two runs are compared by. Only rank 0's has tensors."""

    units: list[Unit]
    start: list[list[Number]]
    steps: list[TracedStep]
    saved: dict[str, list[Number]]
    """By the keys in the saved files."""
    routes: bool
    """Whether the model has experts."""
    samples: bool
    """Whether the job drew tokens at random."""


class Performance(Fact):
    """Of a launch in which nothing else is observed. Times and growth leave out the warm-up."""

    step_seconds: list[Number]
    median_step_seconds: Number
    tokens_per_second: Number
    """This rank's, without padding."""
    shortest_row: int
    longest_row: int
    peak_host: int
    peak_allocated: int | None = None
    peak_reserved: int | None = None
    host_growth: int
    """The median growth of the memory in use, from one step to the next."""
    allocated_growth: int | None = None


class Answer(Fact):
    """A server's reply to one chat request."""

    ready_seconds: Number
    seconds: Number
    problem: str | None = None
    """Why the reply is not a chat completion."""
    text: str = ""
    finish_reason: str | None = None
    completion_tokens: int | None = None


class RankEvidence(Fact):
    format: EvidenceFormat
    run_id: str
    identity: str
    case: str
    phase: str
    rank: int
    world_size: int
    state: Literal["started", "trained", "finished", "waiting", "non-finite", "failed"]
    host: str | None = None
    """Under Slurm: its name for the rank's node."""
    field_count: int | None = None
    """From format 4 on: how many fields the file has, at any depth. The controller adds it."""
    error: str | None = None
    error_in: list[str] | None = None
    """The candidates whose code the error's traceback passes through."""
    errors: dict[str, str] = {}
    """Analyses that raised, by the name of the field that they would have filled."""
    unmeasured: dict[str, str] = {}
    """Analyses that do not understand the job, by the same names, with their reasons."""
    setup: Setup | None = None
    trainer: TrainerReport | None = None
    steps: list[Step] = []
    unstepped_batches: int = 0
    non_finite: NonFinite | None = None
    usage: Usage | None = None
    # Of the analyses.
    trace: Trace | None = None
    saved: Saved | None = None
    layers_recorded: bool | None = None
    base: Base | None = None
    sync: Sync | None = None
    final_distance: Number | None = None
    """The relative distance of the B matrices from those of the uninterrupted run."""
    rows: Rows | None = None
    rollouts: Rollouts | None = None
    images: Images | None = None
    image_reach: ImageReach | None = None
    coverage: Coverage | None = None
    replay: list[Replay] | None = None
    slope: list[Slope] | None = None
    causal_error: Number | None = None
    crossing: Number | None = None
    """How far a packed row's logits move when the row before it changes. Null if no rows were packed."""
    evaluations: list[Evaluation] | None = None
    falls: Losses | None = None
    holdout: Holdout | None = None
    overfit: Overfit | None = None
    randomness: Number | None = None
    """The relative distance between the logits of two passes in training mode."""
    logits_kept: bool | None = None
    # Of other launches.
    reload: Reload | None = None
    reload_declined: str | None = None
    """Why the reference model could be neither loaded whole, nor run in parts."""
    layers: Layers | None = None
    perf: Performance | None = None
    answer: Answer | None = None
    saved_state: TrainingState | None = None
    resumed_state: TrainingState | None = None
