"""Turns a case of the config into its plan. Nothing here needs a model, the network or torch."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Case, Policy, Training
from acceptance.contracts.fields import unknown_name
from acceptance.contracts.plan import DataFacts, Settings
from acceptance.errors import UsageError
from acceptance.planning import builtin_data
from acceptance.planning.arguments import lora_arguments, trainer_arguments
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.data_file import MAX_BYTES, Row, as_json_lines, read_rows
from acceptance.planning.yaml_file import read_text, read_yaml
from acceptance.redaction import without_credentials

_BUILTIN = ("builtin", "builtin:unmasked")
_FULL_STATE = "FULL_STATE_DICT"
# A tiny model has a token for each byte, and 2,048 positions. The rest is for the template.
_TINY_ROW_BYTES = 1800


@dataclass(frozen=True)
class PlannedCase:
    """A case with its files read. `case`, `args` and `accelerate` may hold credentials; `settings` never."""

    name: str
    case: Case
    settings: Settings
    args: dict[str, Any]
    lora: dict[str, Any]
    accelerate: dict[str, Any] | None
    script: Path | None
    rows: list[Row]
    holdout: list[Row]

    @property
    def policy(self) -> Policy:
        return Policy(
            require=self.case.require,
            tolerances=self.case.tolerances,
            waive=self.case.waive,
            budgets=self.case.budgets,
        )

    @property
    def global_batch(self) -> int:
        return int(self.args["per_device_train_batch_size"]) * self.settings.data_parallel

    def data_facts(self) -> DataFacts:
        first: dict[str, int] = {}
        copies = Counter(first.setdefault(json.dumps(row), at) for at, row in enumerate(self.rows))
        return DataFacts(
            sha256=hashlib.sha256(as_json_lines(self.rows).encode()).hexdigest(),
            rows=len(self.rows),
            copies={index: count for index, count in copies.items() if count > 1},
            holdout_rows=len(self.holdout),
        )


def _ensure_fsdp2(place: str, case: Case, fsdp: Any) -> None:
    """On a CPU, accelerate stays with DDP whatever is asked, and setup.effective reports that."""
    keys = {key.removeprefix("fsdp_"): value for key, value in fsdp.items()} if isinstance(fsdp, dict) else {}
    if case.device == "cuda" and str(keys.get("version")) != "2":
        raise UsageError(
            f"{place}: the probe cannot observe FSDP1.", "Put 'fsdp_version: 2' under fsdp_config."
        )
    if keys.get("state_dict_type", _FULL_STATE) != _FULL_STATE:
        raise UsageError(
            f"{place}: with a sharded state dict, Trainer saves no adapter.",
            f"Set fsdp_state_dict_type to {_FULL_STATE}.",
        )


def _accelerate(name: str, case: Case, config: ConfigFile) -> dict[str, Any] | None:
    given = case.accelerate
    settings: Any = read_yaml(config.locate(given), "accelerate config") if isinstance(given, str) else given
    if settings is None:
        return None
    kind = settings.get("distributed_type")
    if kind not in (None, "NO", "MULTI_CPU", "MULTI_GPU", "FSDP"):
        raise UsageError(
            f"cases.{name}.accelerate: the probe cannot observe {kind}.", "Use MULTI_GPU or FSDP."
        )
    if kind != "FSDP":
        return dict(settings)
    given = settings.get("fsdp_config")
    fsdp = {"fsdp_state_dict_type": _FULL_STATE} | (given if isinstance(given, dict) else {})
    _ensure_fsdp2(f"cases.{name}.accelerate", case, fsdp)
    return {**settings, "fsdp_config": fsdp}


def _own_rows(case: Case, path: Path) -> list[Row]:
    return read_rows(
        path, _TINY_ROW_BYTES if case.model.startswith("tiny:") and "cutoff_len" not in case.args else None
    )


def _training_rows(name: str, case: Case, config: ConfigFile, args: dict[str, Any]) -> list[Row]:
    if case.serve:
        return []
    if case.data in _BUILTIN:
        batch = args["per_device_train_batch_size"] * (case.ranks // case.sequence_parallel)
        unmasked = case.data == "builtin:unmasked"
        return builtin_data.training_rows(batch, args["gradient_accumulation_steps"], unmasked=unmasked)
    if case.data.startswith("builtin:"):
        raise UsageError(f"cases.{name}.data: {unknown_name('data', case.data, _BUILTIN)}")
    return _own_rows(case, config.locate(case.data))


def plan_case(name: str, case: Case, config: ConfigFile) -> PlannedCase:
    args = trainer_arguments(name, case)
    accelerate = _accelerate(name, case, config)
    if args.get("fsdp"):
        _ensure_fsdp2(f"cases.{name}.args", case, args.get("fsdp_config"))
    rows = _training_rows(name, case, config, args)
    files = {} if case.data in _BUILTIN else {"data": digest_of(rows)}
    holdout: list[Row] = []
    if case.holdout and case.holdout.data:
        holdout = _own_rows(case, config.locate(case.holdout.data))
        files["holdout"] = digest_of(holdout)
    elif case.holdout:
        if case.data not in _BUILTIN:
            raise UsageError(
                f"cases.{name}.holdout: own data needs its own held-out rows.", "Set 'data' there."
            )
        holdout = builtin_data.holdout_rows()
    script = config.locate(case.script[0]) if case.script else None
    if script:
        files["script"] = digest_of(read_text(script, "script", MAX_BYTES).splitlines())
    if case.serve and (trainer := case.serve.adapter):
        settings = plan_case(trainer, config.config.cases[trainer], config).settings
        files["adapter"] = digest_of(settings.model_dump(mode="json", exclude_defaults=True))
    stated = case.model_dump(mode="json", include=set(Training.model_fields))
    settings = Settings.model_validate(
        without_credentials(stated | {"accelerate": accelerate}) | {"files": files}
    )
    return PlannedCase(name, case, settings, args, lora_arguments(case), accelerate, script, rows, holdout)
