"""The settings that are really in effect, read off the model and the process."""

import re
from collections import Counter

import torch
import torch.distributed as dist

from .. import wire
from ..naming import fold
from ..tensors import dtype_name, plain_name, shape_of
from ..weight_files import ModelFiles
from .parameters import Parameters
from .placement import describe_placement, dropout_of, lora_layers

_WRAPPED = re.compile(r"lora_|base_layer|modules_to_save|original_module")


def weights_dtype(parameters: Parameters) -> torch.dtype:
    """The dtype of most frozen weights."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in parameters.model.parameters() if parameters.trains_weights else parameters.base.values():
        if tensor.is_floating_point():
            sizes[tensor.dtype] += shape_of(tensor).numel()
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def describe_lora(model: torch.nn.Module) -> wire.Lora | None:
    if not (layers := [(layer, adapter) for _, layer, adapter in lora_layers(model)]):
        return None
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    bare = (
        plain_name(name)
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and module is not head
        and not hasattr(module, "lora_A")
    )
    return wire.Lora(
        ranks=sorted({int(layer.r[adapter]) for layer, adapter in layers})[:32],
        scalings=sorted({float(layer.scaling[adapter]) for layer, adapter in layers})[:32],
        dropouts=sorted({dropout_of(layer, adapter) for layer, adapter in layers})[:32],
        untargeted=sorted({name.rpartition(".")[2] for name in bare if not _WRAPPED.search(name)})[:32],
    )


def _device(device: torch.device) -> wire.Device:
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    return wire.Device(type=device.type, uuid=uuid)


def _uses_tf32(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32")


def _weights(parameters: Parameters, files: ModelFiles) -> wire.Weights:
    model, names = (
        parameters.model,
        {id(one): plain_name(n) for n, one in parameters.model.named_parameters()},
    )
    ends = [getattr(model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")]
    embedding, head = (getattr(end, "weight", None) for end in ends)
    apart = head is not None and embedding is not None and head is not embedding
    stored = [bool(files.lookup(names.get(id(one), ""))) for one in (embedding, head)]
    idle = [name for name, entry in parameters.adapter.items() if not entry.optimized]
    return wire.Weights(
        trained=fold({*parameters.adapter, *parameters.unsampled} - set(idle)),
        frozen=fold([*parameters.base, *idle]),
        unsampled=len(parameters.unsampled),
        untied=apart and stored == [True, False] and files.ties,
    )


def _bits(model: torch.nn.Module) -> int | None:
    kinds = {type(one).__name__ for one in model.parameters()}
    return 4 if "Params4bit" in kinds else 8 if "Int8Params" in kinds else None


def describe_setup(
    parameters: Parameters, files: ModelFiles, device: torch.device, compute: torch.dtype, called: set[int]
) -> wire.Setup:
    model = parameters.model
    group = None
    if dist.is_available() and dist.is_initialized():
        group = wire.Group(size=dist.get_world_size(), rank=dist.get_rank(), backend=str(dist.get_backend()))
    setup = wire.Setup(
        group=group,
        device=_device(device),
        sharding=parameters.layout.sharding,
        dtype=dtype_name(compute),
        tf32=_uses_tf32(device),
        checkpointing=any(
            getattr(module, "gradient_checkpointing", False) is True or "Checkpoint" in type(module).__name__
            for module in model.modules()
        ),
        lora=describe_lora(model),
        kt_layers=0,
        kt_variant=None,
        adapter_tensors=len(parameters.adapter),
        external_tensors=sum(entry.external for entry in parameters.adapter.values()),
        placement=describe_placement(parameters),
        weights=_weights(parameters, files) if parameters.trains_weights else None,
        adapter_kind=getattr(kind := getattr(parameters.config, "peft_type", None), "value", kind),
        quantised_bits=_bits(model),
        initialisation=parameters.start if parameters.config is not None else None,
    )
    parameters.layout.describe(setup, called)
    return setup
