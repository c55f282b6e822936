"""LLaMA-Factory's config files."""

import re
from itertools import zip_longest
from pathlib import Path

from acceptance.errors import UsageError
from acceptance.planning.args_from import cutting
from acceptance.planning.args_from.draft import Draft, Trainer
from acceptance.planning.data_file import MAX_ROWS
from acceptance.planning.factory_dataset import INDEX, entries_of, read_datasets
from acceptance.planning.row_forms import Row
from acceptance.recipes._images import FACTORY_TEMPLATES, tiny_family
from acceptance.recipes._recipe import Arguments

_REFUSED = {
    r"tokenized_path": "it saves or loads tokenized rows, which the gate cannot read",
    r"ray_\w+": "Ray starts the ranks, which the probe cannot follow",
    r"\w+_parallel_size|use_mca": "Megatron trains, which the probe cannot observe",
    r"use_badam|(galore|apollo)_layerwise": "the optimizer steps in a way that the probe cannot observe",
    r"use_llama_pro": "it needs a model that was expanded beforehand",
    r"mixture_of_depths": "it rebuilds the model's layers, for which there is no reference",
    r"adapter_name_or_path|reward_model|ref_model\w*": "it needs the files of another run",
}
_PACKAGES = {
    "use_galore": "galore-torch",
    "use_apollo": "apollo-torch",
    "use_adam_mini": "adam-mini",
    "quantization_bit": "bitsandbytes",
    "use_kt": "ktransformers",
}
_OF_DATASETS = (
    r"(eval_)?dataset|(dataset|media)_dir|max_samples|streaming|buffer_size|mix_strategy|interleave_probs"
)
_FOR_IMAGES = re.compile(r"_vl|llava|gemma3$|intern_s|mllama|minicpm_[vo]|pixtral|paligemma|glm4.*v|omni")
_CUTOFF = 2048


def _packed_length(draft: Draft) -> int | None:
    is_packed = draft.args.get("packing", draft.args.get("stage") == "pt") or draft.args.get("neat_packing")
    return draft.count("cutoff_len", _CUTOFF) if is_packed else None


def _folder(draft: Draft, key: str, within: str = "") -> Path:
    name = str(draft.args.get(key) or draft.args.get("dataset_dir", "data"))
    found = draft.find(f"{name}/{within}")
    if found is None:
        raise UsageError(f"There is no {name}/{within}.")
    return found.parent if within else found


def _ensure_without_sound_or_video(draft: Draft) -> None:
    try:
        entries = entries_of(draft.args.get("dataset") or [], _folder(draft, "dataset_dir", INDEX))
    except UsageError:
        return
    for column in (
        key for entry in entries for key in entry.get("columns", ()) if key in ("videos", "audios")
    ):
        raise UsageError(f"Its dataset has {column!r}, and audio and video are not supported.")


def _mount(draft: Draft, key: str, folder: Path) -> None:
    """A job runs in a folder of its own."""
    name = str(draft.args.get(key, "data"))
    target = key if Path(name).is_absolute() or not Path(name).parts or ".." in Path(name).parts else name
    draft.args[key] = target
    source = draft.relative(folder)
    draft.add_to_environment("mounts", [source if source == target else f"{source}:{target}"])


def _own_rows(draft: Draft, folder: Path, media: Path) -> list[list[Row]]:
    """Returns just enough of each dataset's first rows."""
    most = min(draft.count("max_samples", MAX_ROWS), MAX_ROWS)
    taken = 8
    while True:
        taken = min(taken, most)
        datasets = read_datasets(draft.args | {"max_samples": taken}, folder, media, draft.files)
        rounds = ([row for row in rows if row] for rows in zip_longest(*datasets))
        if count := cutting.enough_of(draft, rounds, _packed_length(draft)):
            return [rows[:count] for rows in datasets]
        if taken == most or max(map(len, datasets)) < taken:
            raise UsageError("Its dataset has too little for its batch.")
        taken *= 4


def _use_own_dataset(draft: Draft) -> None:
    """Raises UsageError, with the draft unchanged, if the dataset cannot be used."""
    folder, media = _folder(draft, "dataset_dir", INDEX), _folder(draft, "media_dir")
    entries_of(draft.args.get("eval_dataset") or [], folder)
    datasets = _own_rows(draft, folder, media)
    draft.put("max_samples", max(map(len, datasets)))
    _mount(draft, "dataset_dir", folder)
    if "media_dir" in draft.args:
        _mount(draft, "media_dir", media)
    draft.remark(f"It trains on its own dataset, in {draft.relative(folder)}.")


class LlamaFactory(Trainer):
    def is_named_by(self, draft: Draft) -> bool:
        return draft.case.get("recipe") == "llamafactory" or draft.command[:1] == ["llamafactory-cli"]

    def wrote(self, args: Arguments) -> bool:
        return "model_name_or_path" in args and bool(args.keys() & {"stage", "template", "finetuning_type"})

    def ensure_supported(self, draft: Draft) -> None:
        if draft.command or draft.case.get("recipe") == "script":
            raise UsageError(
                "LLaMA-Factory's files go with its recipe.", "Set 'recipe: llamafactory', and no script."
            )
        if "model" in draft.args and "model_name_or_path" not in draft.args:
            raise UsageError("It is for LLaMA-Factory's v1 engine, which the recipe does not start.")
        if not draft.args.get("do_train"):
            raise UsageError("It has no 'do_train', so it trains nothing.")
        draft.refuse(_REFUSED)
        for key, package in _PACKAGES.items():
            draft.need(key, package)
        _ensure_without_sound_or_video(draft)

    def set_up(self, draft: Draft) -> None:
        draft.case["recipe"] = "llamafactory"
        model, template = draft.case["model"], str(draft.args.get("template"))
        family = tiny_family(model)
        if family and "/" not in family and _FOR_IMAGES.search(template):
            fitting = [name for name, templates in FACTORY_TEMPLATES.items() if template in templates]
            if family not in fitting:
                fix = "Use 'model: tiny:auto'." if fitting else "Name the file's own model."
                raise UsageError(f"Its template {template} is for images, and not for those of {model}.", fix)
        if draft.args.get("use_kt") and family:
            raise UsageError("With 'use_kt', it needs a model of a family that KTransformers knows.")

    def put_in_data(self, draft: Draft) -> None:
        why = ""
        if draft.args.get("dataset") and "data" not in draft.case:
            try:
                _use_own_dataset(draft)
                return
            except UsageError as error:
                if "dataset" in draft.own:
                    raise
                why = error.problem
        draft.set_aside(_OF_DATASETS)
        is_pretraining = draft.args.get("stage") == "pt"
        cutting.use_builtin_rows(draft, why, _packed_length(draft), documents=is_pretraining)


TRAINER = LlamaFactory()
