"""Turns a case of the config into its plan. Nothing here needs a model, the network or torch."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Case, Policy, Training, unknown_name
from acceptance.contracts.plan import DataFacts, Settings
from acceptance.errors import UsageError
from acceptance.planning import builtin_data
from acceptance.planning.arguments import lora_arguments, trainer_arguments
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.data_file import MAX_BYTES, Row, as_json_lines, read_rows
from acceptance.planning.yaml_file import read_text, read_yaml
from acceptance.redaction import without_credentials

_BUILTIN = ("builtin", "builtin:unmasked")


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
        return Policy(require=self.case.require, tolerances=self.case.tolerances, waive=self.case.waive)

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


def _accelerate(name: str, case: Case, config: ConfigFile) -> dict[str, Any] | None:
    given = case.accelerate
    settings: Any = read_yaml(config.locate(given), "accelerate config") if isinstance(given, str) else given
    if settings is None:
        return None
    kind, fsdp = settings.get("distributed_type"), settings.get("fsdp_config")
    version = str(fsdp.get("fsdp_version")) if isinstance(fsdp, dict) else None
    if kind not in (None, "NO", "MULTI_CPU", "MULTI_GPU", "FSDP") or (kind == "FSDP" and version != "2"):
        raise UsageError(
            f"cases.{name}.accelerate: the probe observes DDP and FSDP2 only.",
            "Use distributed_type MULTI_GPU, or FSDP with 'fsdp_version: 2' under fsdp_config.",
        )
    return dict(settings)


def _training_rows(name: str, case: Case, config: ConfigFile, args: dict[str, Any]) -> list[Row]:
    if case.data in _BUILTIN:
        batch = args["per_device_train_batch_size"] * (case.ranks // case.sequence_parallel)
        unmasked = case.data == "builtin:unmasked"
        return builtin_data.training_rows(batch, args["gradient_accumulation_steps"], unmasked=unmasked)
    if case.data.startswith("builtin:"):
        raise UsageError(f"cases.{name}.data: {unknown_name('data', case.data, _BUILTIN)}")
    return read_rows(config.locate(case.data))


def plan_case(name: str, case: Case, config: ConfigFile) -> PlannedCase:
    args = trainer_arguments(name, case)
    accelerate = _accelerate(name, case, config)
    rows = _training_rows(name, case, config, args)
    files = {} if case.data in _BUILTIN else {"data": digest_of(rows)}
    holdout: list[Row] = []
    if case.holdout and case.holdout.data:
        holdout = read_rows(config.locate(case.holdout.data))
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
    stated = case.model_dump(mode="json", include=set(Training.model_fields))
    settings = Settings.model_validate(
        without_credentials(stated | {"accelerate": accelerate}) | {"files": files}
    )
    return PlannedCase(name, case, settings, args, lora_arguments(case), accelerate, script, rows, holdout)
