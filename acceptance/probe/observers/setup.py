"""The settings that are really in effect, read off the model and the process."""

import torch
import torch.distributed as dist

from .. import wire
from ..layouts import shape_of
from ..naming import fold, unfold
from ..subject.names import name_in_files
from ..subject.quantisation import quantised_bits
from ..subject.roles import add_roles, has_role
from ..subject.subject import Subject
from ..tensors import dtype_name
from .groups import Group


def _device(device: torch.device) -> wire.Device:
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    return wire.Device(type=device.type, uuid=uuid)


def _uses_tf32(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32")


def _process_group() -> wire.Group | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return wire.Group(size=dist.get_world_size(), rank=dist.get_rank(), backend=str(dist.get_backend()))


def _is_untied(subject: Subject) -> bool:
    """Tells whether the head is apart from the embedding, though the files have one weight for both."""
    embedding = getattr(subject.architecture.embedding, "weight", None)
    head = getattr(subject.architecture.head, "weight", None)
    if head is None or embedding is None or head is embedding:
        return False
    name_of = {id(tensor): name for name, tensor in subject.tensors.items()}
    files = subject.files
    has_embedding = files.lookup(name_of.get(id(embedding), "")) is not None
    has_head = files.lookup(name_of.get(id(head), "")) is not None
    return has_embedding and not has_head and files.ties


def _weights(subject: Subject) -> wire.Weights:
    unoptimized = {name for name, entry in subject.adapter.items() if not entry.optimized}
    return wire.Weights(
        trained=fold({*subject.adapter, *subject.unsampled} - unoptimized),
        frozen=fold([*subject.base, *unoptimized]),
        unsampled=len(subject.unsampled),
        untied=_is_untied(subject),
    )


def _has_started(subject: Subject) -> bool:
    """Tells whether the adapter changes anything before the first update."""
    return any(
        bool(subject.layout.part(entry.parameter)[0].any())
        for name, entry in subject.adapter.items()
        if has_role(name, "starts-at-zero") and not entry.external
    )


def _placement(subject: Subject) -> wire.Placement:
    adapters = subject.adapters
    head = subject.architecture.head
    bare: list[str] = []
    ends: list[str] = []
    copies: list[str] = []
    for name, module in subject.modules:
        if has_role(name, "adapter-internal"):
            continue
        original = adapters.original(module)
        is_embedding = isinstance(original, torch.nn.Embedding)
        if is_embedding or module is head:
            ends.append(name_in_files(name))
        if adapters.is_copied(module):
            copies.append(name_in_files(name))
        elif not adapters.is_adapted(module) and (is_embedding or subject.architecture.is_linear(original)):
            bare.append(name_in_files(name))
    adapted = adapters.lora_layers()
    adapted_parameters = {name for layers in adapted if layers.fused for name in unfold(layers.modules)}
    fused_experts = {
        name_in_files(name)
        for name, tensor in subject.base.items()
        if len(shape_of(tensor)) == 3 and has_role(name, "expert")
    }
    return wire.Placement(
        adapted=adapted,
        bare=fold(bare),
        bare_experts=fold(fused_experts - adapted_parameters),
        ends=fold(ends),
        copies=fold(copies),
        started=_has_started(subject),
    )


def describe_setup(
    subject: Subject, groups: list[Group], device: torch.device, compute: torch.dtype, called: set[int]
) -> wire.Setup:
    setup = wire.Setup(
        group=_process_group(),
        device=_device(device),
        sharding=subject.layout.sharding,
        dtype=dtype_name(compute),
        tf32=_uses_tf32(device),
        checkpointing=subject.architecture.uses_checkpointing(),
        lora=subject.adapters.lora(),
        kt_layers=0,
        kt_variant=None,
        adapter_tensors=len(subject.adapter),
        external_tensors=sum(entry.external for entry in subject.adapter.values()),
        placement=_placement(subject),
        groups=[group.facts for group in groups],
        weights=_weights(subject) if subject.trains_weights else None,
        adapter_kind=subject.adapters.kind,
        quantised_bits=quantised_bits(subject.model),
        initialisation=subject.adapters.initialisation,
    )
    subject.layout.describe(setup)
    subject.kernels.describe(setup, called)
    add_roles(setup)
    return setup
