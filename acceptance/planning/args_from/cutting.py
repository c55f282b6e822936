"""What the trainers share: the keys that belong to the run, its length, and how many rows it needs."""

import itertools
import math
import re
from collections.abc import Iterable
from pathlib import Path

from acceptance.errors import UsageError
from acceptance.planning import builtin_data
from acceptance.planning.args_from.draft import Draft
from acceptance.planning.data_file import MAX_ROWS, Form
from acceptance.planning.row_forms import Row, texts_of
from acceptance.planning.yaml_file import read_json
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.recipes._hugging_face import HOUSEKEEPING
from acceptance.recipes._objectives import STEPS

_OF_THE_RUN = (
    r"output_dir|resume_from_checkpoint|save_(steps|strategy|only_model|on_each_node)|ddp_backend|local_rank"
    r"|load_best_model_at_end|metric_for_best_model|greater_is_better|early_stop\w*|load_from_cache_file"
    r"|dataloader_persistent_workers|preprocessing_batch_size|do_predict|predict_with_generate"
)
_KERNELS = {
    r"fp8|tf32": "it computes in a format that only a GPU has",
    r"(use|enable)_liger_kernel|use_unsloth\w*|use_v1_kernels": "it needs a GPU's kernels",
}
_ATTENTION = ("flash_attn", "attn_implementation", "attn_impl")
_EVALUATED_EVERY = 2


def ensure_supported(draft: Draft) -> None:
    draft.refuse({r"use_vllm": "completions come from a server that the gate does not start"})
    draft.need("deepspeed", "deepspeed")
    if not draft.is_on_cpu:
        return
    draft.refuse({pattern: f"{reason}, and the device is cpu" for pattern, reason in _KERNELS.items()})
    for key in _ATTENTION:
        if re.search(r"fa\d|flash", str(draft.args.get(key))):
            raise UsageError(f"With {key!r}, it needs FlashAttention, and the device is cpu.")


def _read_deepspeed_config(draft: Draft) -> None:
    name = draft.args.get("deepspeed")
    if isinstance(name, str):
        if not (path := draft.find(name)):
            raise UsageError(f"Its DeepSpeed config {name} is not found.")
        draft.args["deepspeed"] = read_json(path, "DeepSpeed config")


def cut(draft: Draft) -> None:
    """What is set aside here is left to the recipe's defaults for the case's depth."""
    is_smoke = draft.case.get("depth") == "smoke"
    draft.set_aside(
        rf"(?!trust_remote_code)({HOUSEKEEPING.pattern})|{_OF_THE_RUN}|num_train_epochs|max_steps"
    )
    has_warm_up = any(draft.args.get(key) for key in ("warmup_ratio", "warmup_steps"))
    draft.set_aside(r"warmup_(ratio|steps)" if is_smoke else r"warmup_ratio")
    if has_warm_up and not is_smoke and "warmup_ratio" not in draft.own:
        draft.put("warmup_steps", 1)
    if is_smoke:
        draft.set_aside(r"gradient_accumulation_steps")
    if "steps" in (draft.args.get("eval_strategy"), draft.args.get("evaluation_strategy")):
        draft.put("eval_steps", 1 if is_smoke else _EVALUATED_EVERY)
    elif "eval_steps" in draft.args:
        draft.put("eval_steps", _EVALUATED_EVERY)
    _read_deepspeed_config(draft)


def _sequences(draft: Draft) -> int:
    """Returns how many an epoch is to have."""
    at_once = draft.count("per_device_train_batch_size", 2) * draft.count("ranks", 1)
    accumulation = draft.count("gradient_accumulation_steps", 1 if draft.case.get("depth") == "smoke" else 2)
    if draft.case.get("objective") in ON_ROLLOUTS:
        return at_once * accumulation * STEPS
    return builtin_data.row_count(at_once, accumulation)


def with_held_out(draft: Draft, rows: int) -> int:
    held_out = draft.args.get("val_size") or draft.args.get("split_dataset_ratio")
    if not isinstance(held_out, int | float) or held_out <= 0:
        return rows
    return rows + int(held_out) if held_out >= 1 else math.ceil(rows / (1 - held_out))


def enough_of(draft: Draft, groups: Iterable[list[Row]], packed_length: int | None) -> int | None:
    """Returns how many of the groups of rows make an epoch, or None if all of them do not."""
    sequences = with_held_out(draft, _sequences(draft))
    is_bytewise = builtin_data.is_bytewise(draft.case["model"])
    needed = builtin_data.characters_in((packed_length or 0) * (sequences + 1), is_bytewise)
    rows = characters = 0
    for count, group in enumerate(groups, 1):
        rows += len(group)
        characters += sum(len(text) for row in group for text in texts_of(row)) if packed_length else 0
        if rows >= sequences and characters >= needed:
            return count
    return None


def use_builtin_rows(draft: Draft, why: str, packed_length: int | None, *, documents: bool = False) -> None:
    if "data" in draft.case and not str(draft.case["data"]).startswith("builtin"):
        draft.remark(f"It trains on {draft.case['data']}.")
        return
    draft.remark(f"It trains on built-in rows. {why}".strip())
    count: int | None = with_held_out(draft, _sequences(draft))
    if packed_length and not documents and draft.case.get("data") != "builtin:text":
        rows = ([builtin_data.plain_row(index)] for index in itertools.count())
        count = enough_of(draft, itertools.islice(rows, 10 * MAX_ROWS), packed_length)
    if count is None:
        raise UsageError("Its batch and its packing take too many rows.", "Lower the length limit in 'args'.")
    if count != _sequences(draft):
        draft.case.setdefault("rows", count)


def use_file(draft: Draft, path: Path, packed_length: int | None) -> None:
    """Gives the case the first rows of a file. Raises UsageError if they will not do."""
    objective = draft.case.get("objective")
    count = with_held_out(draft, _sequences(draft))
    rows = draft.files.read(path, Form(objective=objective, first=MAX_ROWS if packed_length else count)).rows
    if any("images" in row for row in rows):
        raise UsageError(f"{path.name} has images.")
    taken = enough_of(draft, ([row] for row in rows), packed_length)
    if taken is None:
        raise UsageError(f"{path.name} has too little for its batch.")
    draft.case |= {"data": draft.relative(path), "rows": draft.case.get("rows", taken)}
    draft.remark(f"It trains on the first {draft.case['rows']} rows of {draft.relative(path)}.")
