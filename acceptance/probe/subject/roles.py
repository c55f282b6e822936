"""What a tensor or a module is for, as its canonical name tells."""

import re
from collections.abc import Iterable
from typing import Literal, get_args

from ..naming import fold, matches, unfold
from ..wire import RecordedRole, Setup
from .names import layers_fused_in

Role = (
    RecordedRole
    | Literal[
        "adapter",
        "adapter-internal",
        "embedding",
        "embedding-or-head",
        "expert",
        "experts-module",
        "first-factor",
        "for-images",
        "lora",
        "one-expert",
        "outside-the-model",
        "prompt",
        "reward-bias",
        "starts-at-zero",
        "tower",
        "waits",
    ]
)

_TOWER = r"vision|visual|audio|multi_modal|(^|\.)(connector|aligner|image_newline)\b"
_FOR_IMAGES = r"vision|visual|multi_modal|(^|\.)(connector|aligner|projector|image_newline)\b"
_PROJECTOR = r"projector|connector|aligner|visual\.merger|embed_vision"
_NEW_HEAD = r"^(base_model\.model\.)?(v_head|score|classifier|pre_classifier|classification_head|pooler)\b"
_PATTERNS: dict[Role, str] = {
    "adapter": r"lora_|modules_to_save|trainable_tokens",
    "adapter-internal": r"lora_|base_layer|modules_to_save|original_module|token_adapter",
    "bias-or-norm": r"(?i)\.bias$|^(?!.*lora_).*(layernorm|rmsnorm|[._]norm\.)",
    "embedding": r"embed|wte|wpe|^shared\.",
    "embedding-or-head": r"embed|wte|wpe|lm_head",
    "expert": r"expert",
    "experts-module": r"\.experts$",
    "first-factor": r"(?i)lora_(embedding_)?a\b",
    "for-images": _FOR_IMAGES,
    # The indexer of sparse attention only picks tokens, so the loss gives it no gradient.
    "idle-for-text": rf"{_TOWER}|(^|\.)indexer(\.|$)",
    "image-tower": rf"^(?!.*({_PROJECTOR})).*(vision|visual)",
    "lora": r"lora_",
    "lora-a": r"\.lora_A(\.|$)",
    "matrix": r"^(?!.*(norm|bias))(.*lora_(embedding_)?[AB]\.|.*(lm_head|embed_tokens)\.)",
    "new-head": _NEW_HEAD,
    "one-expert": r"experts\.\d+\.",
    # Trainers leave routers, experts, projectors and a new head out of "all linear layers".
    "optional-target": rf"(gate|router)$|\.router\.|\.experts\.|lora_experts|projector|{_NEW_HEAD}",
    "outside-the-model": r"v_head|prompt_encoder",
    "projector": _PROJECTOR,
    "prompt": r"prompt_encoder",
    # Mamba's kernels take these layers' weights and never call them, so peft refuses to adapt them.
    "read-directly": r"(mixer|mamba)\.(out_proj|dt_proj)$",
    "reward-bias": r"(^|\.)v_head\.summary\.bias$",
    "starts-at-zero": r"lora_B\.[^.]+\.weight|lora_embedding_A",
    "tower": _TOWER,
    "two-projections": r"gate_up_proj$",
    # LoRA starts one factor at zero, and the other has no gradient until that one has moved.
    "waits": r"(?i)lora_a(\.|$)|lora_embedding_b",
}
_COMPILED = {role: re.compile(pattern) for role, pattern in _PATTERNS.items()}


def has_role(name: str, role: Role) -> bool:
    return bool(_COMPILED[role].search(name))


def is_idle(name: str, unreached: Iterable[str], *, images: bool) -> bool:
    """Tells whether the rows give a tensor no gradient. `unreached` has the patterns of the model."""
    if images and has_role(name, "for-images"):
        return any(matches(name, pattern) for pattern in unreached)
    return has_role(name, "idle-for-text") or any(matches(name, pattern) for pattern in unreached)


def _listed_names(setup: Setup) -> set[str]:
    lists = [group.tensors for group in setup.groups or ()]
    if setup.placement:
        lists += [setup.placement.bare, setup.placement.copies]
        lists += [layers.modules for layers in setup.placement.adapted]
    if setup.weights:
        lists += [setup.weights.trained, setup.weights.frozen]
    return {name for folded in lists for name in unfold(folded)}


def add_roles(setup: Setup) -> None:
    """Fills in what the judge must know of the names that the facts list."""
    names = _listed_names(setup)
    by_role = {role: [name for name in names if has_role(name, role)] for role in get_args(RecordedRole)}
    setup.roles = {role: fold(found) for role, found in by_role.items() if found}
    if setup.placement:
        fused = (name for layers in setup.placement.adapted if layers.fused for name in layers.modules)
        setup.placement.fused_layers = {name.rpartition(".")[2]: layers_fused_in(name) for name in fused}
