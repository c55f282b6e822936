"""The settings of the losses on rollouts and of KTO, for the probe and the judge alike."""

from dataclasses import dataclass

ON_ROLLOUTS = ("grpo", "rloo")
GRPO_LOSSES = ("grpo", "dapo", "dr_grpo", "bnpo")
KTO_LOSSES = ("kto", "apo_zero_unpaired")
"""Both by TRL's names."""


@dataclass(frozen=True)
class Sampler:
    """How completions are drawn. None is for what nobody has stated."""

    group_size: int | None = None
    max_completion_length: int | None = None
    max_prompt_length: int | None = None
    temperature: float = 1.0
    batches_per_round: int | None = None
    """How many micro-batches a rank makes of one round of sampling."""
    iterations: int | None = None
    """How often each completion is trained on."""
    keeps_every_token: bool = False
    """Whether top-k and its kin are stated to be off."""
    is_altered: bool = False
    """Whether a penalty or another option may change the probabilities, or where a completion stops."""


@dataclass(frozen=True)
class PolicyLoss:
    loss_type: str = "grpo"
    """One of GRPO_LOSSES, or `dapo by step`, which divides by a step's tokens and not by a round's."""
    reward_weights: tuple[float, ...] = ()
    reward_range: tuple[float, float] | None = None
    scale_rewards: str = "group"
    """Whose standard deviation divides the advantages: `group`, `batch` or `none`."""
    std_correction: int = 1
    """1 for a sample's standard deviation, and 0 for a population's."""
    std_epsilon: float = 1e-4
    clip_low: float = 0.2
    clip_high: float = 0.2
    largest_ratio: float | None = None
    ratio_by_sequence: bool = False
    beta: float = 0.0
    """The weight of the KL term."""
    weighs_kl_by_ratio: bool = False
    masks_truncated: bool = False
    learns_padding_token: bool = True
    """Whether a padding token that happens to be sampled counts like any other."""
    shows_special_tokens: bool = False
    """Whether the reward's text has those that are sampled within a completion."""


@dataclass(frozen=True)
class KtoLoss:
    loss_type: str = "kto"
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    sft_weight: float = 0.0
    """The weight of cross-entropy on the desirable answers."""
    kl_ranks: tuple[int, ...] | None = None
    """The ranks over which the KL estimate is averaged, if not all."""
