"""Builds, loads and calls the reference's models, through transformers and peft where formulas do not."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..job import Job
from ..subject.architecture import Reference
from ..subject.libraries.transformers import follow_renaming
from .kept import KeptLogits
from .recording import CannotRebuildError, hidden_state
from .weightless import without_weights
from .weights import Files

_TRAINERS = ("trl", "llamafactory")
_STARTS_THAT_LEAVE_THE_BASE = (True, False, "gaussian")


def imported_trainers() -> list[str]:
    """Returns those that this process has imported, and that may have patched the reference's code."""
    return [name for name in _TRAINERS if name in sys.modules]


def can_load_models() -> bool:
    return find_spec("transformers") is not None


def ends_of(model: torch.nn.Module) -> tuple[torch.nn.Module, torch.nn.Module | None]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def is_tied(model: torch.nn.Module) -> bool:
    configs = (model.config, getattr(model.config, "text_config", None))
    return any(getattr(config, "tie_word_embeddings", False) for config in configs)


def causal_logits(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return output["logits"] if hasattr(output, "logits") else hidden_state(output)


def _change(config: Any, changes: Mapping[str, Any]) -> None:
    config.get_text_config().update(dict(changes))
    if "num_labels" in changes:
        config.num_labels = changes["num_labels"]


def build_without_weights(files: Files, reference: Reference, dtype: torch.dtype) -> torch.nn.Module:
    if not can_load_models():
        raise CannotRebuildError(
            "there are no formulas for this family, and transformers is not under environment.requirements"
        )
    import transformers

    if reference.remote or reference.model_class is None:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=reference.remote)
        build = partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=reference.remote)
    else:
        model_class = getattr(transformers, reference.model_class)
        config = model_class.config_class.from_pretrained(files.folder)
        build = model_class._from_config
    _change(config, reference.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        part._experts_implementation = "eager"
    model = without_weights(partial(build, config, attn_implementation="eager", torch_dtype=dtype))
    follow_renaming(files.index, model)
    return model


def class_with_tower(reference: Reference) -> str | None:
    """The causal model of such a family is only its text part, or there is none."""
    has_tower = reference.is_causal and str(reference.model_class).endswith("ForConditionalGeneration")
    return reference.model_class if has_tower and not reference.remote else None


def load_model(job: Job, folder: str, kept: KeptLogits) -> torch.nn.Module:
    import transformers

    options = {"torch_dtype": kept.dtype, "trust_remote_code": trusts_model_code(job)}
    if job.device == "cuda":
        options["device_map"] = "auto"
    if kept.dtype == torch.float32 and kept.autocast is None:
        # Another attention kernel than the trainer's, where the precision lets the two be compared.
        options["attn_implementation"] = "eager"
    reference = kept.reference
    if with_tower := class_with_tower(reference):
        return getattr(transformers, with_tower).from_pretrained(folder, **options).eval()
    if reference.is_causal:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    if reference.remote or reference.model_class is None:
        raise CannotRebuildError("its class is not one of transformers' own")
    if "num_labels" in reference.config:
        options |= {
            "num_labels": reference.config["num_labels"],
            "ignore_mismatched_sizes": folder == job.model,
        }
    model = getattr(transformers, reference.model_class).from_pretrained(folder, **options)
    _change(model.config, reference.config)
    if folder == job.model:
        model.load_state_dict(kept.new_head, strict=False)
    return model.eval()


def trusts_model_code(job: Job) -> bool:
    return bool(job.args.get("trust_remote_code"))


def _adapter_config(folder: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # peft will say what is wrong with it.
        return dict(json.loads(Path(folder, "adapter_config.json").read_bytes()))
    return {}


def modules_that_an_adapter_copies(folder: str) -> list[str]:
    config = _adapter_config(folder)
    if config.get("init_lora_weights", True) not in _STARTS_THAT_LEAVE_THE_BASE:
        raise CannotRebuildError("loading this adapter rewrites all of it")
    return list(config.get("modules_to_save") or ())


def load_adapter(model: torch.nn.Module, folder: str, routers: list[str]) -> torch.nn.Module:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(folder)
    if not routers:
        return PeftModel.from_pretrained(model, folder, config=config).eval()
    # KT made linear layers of them. In the reference, the same factors adapt a bare weight.
    config.exclude_modules = routers
    config.target_parameters = [f"{router}.weight" for router in routers]
    config.lora_dropout = 0.0  # peft refuses it there, and it is idle in evaluation mode.
    adapted = PeftModel.from_pretrained(model, folder, config=config).eval()
    for wrapper in (module for module in adapted.modules() if hasattr(module, "parameter_name")):
        # peft's wrapper hides a router's bias from the layer that reads it.
        vars(wrapper).update(wrapper.get_base_layer().named_buffers(recurse=False))
    return adapted


def merge_adapter(model: torch.nn.Module) -> torch.nn.Module:
    return model.merge_and_unload()


def merge_layers(modules: list[Any]) -> None:
    for module in modules:
        if hasattr(type(module), "merged"):
            module.merge()


def forget_merges(modules: list[Any]) -> None:
    for module in modules:
        if hasattr(type(module), "merged"):
            module.merged_adapters.clear()
