"""Finds, builds or fetches a case's model."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from acceptance.cache import cache_folder, use_entry
from acceptance.contracts.base import digest_of
from acceptance.contracts.fields import unknown_name
from acceptance.contracts.plan import CasePlan, Dtype, ModelFacts, Settings
from acceptance.errors import NoRoomError, RunnerError, UsageError
from acceptance.planning import families
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.hub import NO_ROOM, SUPPORT_FILES
from acceptance.planning.tiny import FAMILIES, TOKENIZERS, build_tiny_model, write_tokenizer
from acceptance.recipes import recipe_named, stated
from acceptance.recipes._heads import wanted_shape
from acceptance.recipes._images import has_tiny_tower
from acceptance.scheduling.needs import gibibytes
from acceptance.scheduling.processes import Invocation, run_to_end
from acceptance.storage import sha256_of

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
_DTYPES: dict[str, Dtype] = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_HASHED_WHOLE = 64 * 2**20


@dataclass(frozen=True)
class ModelSource:
    kind: Literal["tiny", "folder", "alias", "hub", "family", "shrunk"]
    name: str
    original: "ModelSource | None" = None
    """Of a shrunk model."""

    @property
    def is_built_in_environment(self) -> bool:
        return self.kind in ("family", "shrunk")


def _lacking(folder: Path, *, weights: bool = True) -> str | None:
    try:
        if not isinstance(json.loads((folder / "config.json").read_bytes()), dict):
            return "a readable config.json"
    except (OSError, ValueError):
        return "a readable config.json"
    if weights and not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
        return "weights (*.safetensors or *.bin)"
    return None


def _tiny_source(place: str, name: str) -> ModelSource:
    family, *variants = name.split("+")
    if not re.fullmatch(r"[\w.-]+", family):
        raise UsageError(
            f"{place}: {unknown_name('model', f'tiny:{family}', (f'tiny:{one}' for one in FAMILIES))}"
        )
    for variant in (variant for variant in variants if variant not in TOKENIZERS):
        raise UsageError(f"{place}: {unknown_name('tokenizer', variant, TOKENIZERS)}")
    return ModelSource("tiny" if family in FAMILIES else "family", name)


def model_source(case: str, model: str, config: ConfigFile, aliases: Mapping[str, str]) -> ModelSource:
    place, name = f"cases.{case}.model", model.removeprefix("tiny:")
    if name == model:
        return _stored_source(place, model, config, aliases, weights=True)
    if "/" not in name:
        return _tiny_source(place, name)
    return ModelSource("shrunk", name, _stored_source(place, name, config, aliases, weights=False))


def _stored_source(
    place: str, model: str, config: ConfigFile, aliases: Mapping[str, str], *, weights: bool
) -> ModelSource:
    if model in aliases:
        return ModelSource("alias", aliases[model])
    folder = config.locate(model)
    if folder.is_dir():
        if lacking := _lacking(folder, weights=weights):
            raise UsageError(f"{place}: {folder} lacks {lacking}.", "Name a transformers model's folder.")
        return ModelSource("folder", str(folder.resolve()))
    if not _HUB_ID.fullmatch(model):
        raise UsageError(
            f"{place}: there is no folder {folder}.", "Name a folder, a hub id like org/name, or tiny:llama."
        )
    return ModelSource("hub", model)


def _fetch(name: str, scratch: Path, offline: bool, *, weights: bool) -> Path:
    repository, _, revision = name.partition("@")
    result = scratch / "snapshot.txt"
    variables = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if offline:
        variables["HF_HUB_OFFLINE"] = "1"
    entry = cache_folder() / "downloaded-models" / digest_of(repository)
    use_entry(entry, scratch)
    command = [sys.executable, "-m", "acceptance.planning.hub", repository, revision, str(result), str(entry)]
    outcome = run_to_end(Invocation(command + ["without-weights"] * (not weights), variables, scratch))
    if outcome.exit_code == NO_ROOM:
        needed, place = json.loads(result.read_bytes())
        raise NoRoomError(
            f"The model {name} needs {gibibytes(needed)} of disk, which {place} does not have free.",
            "Free some space, or set 'model-cache' in the host settings.",
            Path(place),
            needed,
        )
    if outcome.exit_code:
        raise RunnerError(
            f"Could not fetch the model {name}: {' '.join(outcome.tail(1))}",
            "Check its name, that the hub is reachable, and that HF_TOKEN may read it.",
        )
    folder = Path(result.read_text(encoding="utf-8")).absolute()
    if lacking := _lacking(folder, weights=weights):
        raise RunnerError(f"The download of {name} lacks {lacking}.", "Run again with the hub in reach.")
    return folder


def _listing_digest(folder: Path) -> str:
    """Large files count by their size: reading a 1 TB model on every run would cost more than training."""
    sizes = {path: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    return digest_of({p.name: sha256_of(p) if size <= _HASHED_WHOLE else size for p, size in sizes.items()})


def _stored(source: ModelSource, model: str, scratch: Path, offline: bool, *, weights: bool) -> Path:
    folder = (
        _fetch(source.name, scratch, offline, weights=weights) if source.kind == "hub" else Path(source.name)
    )
    if source.kind == "alias" and (lacking := _lacking(folder, weights=weights)):
        raise RunnerError(
            f"The host maps {model} to {folder}, which lacks {lacking}.",
            "Correct 'models' in the host settings.",
        )
    return folder


def facts_of(folder: Path, settings: Settings, revision: str | None = None) -> ModelFacts:
    config = json.loads((folder / "config.json").read_bytes())
    return ModelFacts(
        revision=revision or _listing_digest(folder),
        config_sha256=sha256_of(folder / "config.json"),
        stored_dtype=_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype"))),
        quantised=any("quantization_config" in part for part in (config, config.get("text_config") or {})),
        unreached=families.unreached(config, one_step=settings.depth == "smoke"),
        no_reference=families.no_reference(config),
        rearranged=families.is_rearranged(config),
        shape=families.shape_of(config),
        classifies=families.classifies(config),
        has_dropout=families.has_dropout(config),
        has_processor=any(folder.glob("*processor_config.json")),
        unreached_by_images=families.unreached_by_images(config),
    )


def ensure_trainable(plan: CasePlan) -> None:
    settings = plan.settings
    if settings.has_images and plan.model and not plan.model.has_processor:
        raise RunnerError(
            f"The rows have images, and {settings.model} has no processor for them.",
            "Name an image-text model, or use rows of text.",
        )
    if refusal := recipe_named(settings.recipe).why_untrainable(stated(plan)):
        reason, fix = refusal
        raise RunnerError(f"The {settings.recipe} recipe cannot train {settings.model}: {reason}.", fix)


def provide_model(
    source: ModelSource, settings: Settings, scratch: Path, *, offline: bool
) -> tuple[Path, ModelFacts]:
    """The model's folder, ready for a job with no network. `scratch` must be the case's own."""
    if source.kind == "tiny":
        folder = scratch / f"tiny-{source.name}"
        recipe = recipe_named(settings.recipe)
        build_tiny_model(
            source.name,
            folder,
            half=recipe.stores_half(settings),
            wide=recipe.needs_width(settings),
        )
    else:
        folder = _stored(source, settings.model, scratch, offline, weights=True)
    return folder.resolve(), facts_of(folder, settings, folder.name if source.kind == "hub" else None)


def order_model(
    source: ModelSource, plan: CasePlan, scratch: Path, *, offline: bool
) -> tuple[Path, dict[str, Any]]:
    """For one that the environment builds: a folder with all but its weights, and what to build there."""
    settings = plan.settings
    folder = scratch.resolve() / "tiny-model"
    recipe = recipe_named(settings.recipe)
    order = {
        "half": recipe.stores_half(settings),
        "remote": recipe.trusts_model_code(settings),
        "shape": wanted_shape(settings, plan.mentions),
        "images": settings.has_images or has_tiny_tower(settings.model),
    }
    if source.original is None:
        kind, *variants = source.name.split("+")
        return folder, order | {"kind": kind, "tokens": write_tokenizer(variants, folder)}
    folder.mkdir()
    original = _stored(source.original, source.name, scratch, offline, weights=False)
    for path in (path for pattern in SUPPORT_FILES for path in original.glob(pattern)):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    shape = families.shape_of(json.loads((original / "config.json").read_bytes()))
    return folder, order | {"kind": None, "tokens": {}, "shape": shape or "decoder"}
