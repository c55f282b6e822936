"""The gate's decision as an in-toto test-result statement. It is not signed."""

import json
from typing import Any

from acceptance.contracts.base import digest_of
from acceptance.contracts.run import Origin
from acceptance.contracts.verdict import SealedFile, Verdict
from acceptance.planning.config_file import ConfigFile
from acceptance.storage import sha256_of

_LISTS = {"passedTests": ("passed",), "warnedTests": ("waived",), "failedTests": ("failed", "not-run")}


def _described(files: list[SealedFile]) -> list[dict[str, Any]]:
    return [{"name": file.filename, "digest": {"sha256": file.sha256}} for file in files]


def as_statement(verdict: Verdict, config: ConfigFile, origin: Origin | None) -> str:
    results = {
        f"{case}/{c.id}" if case else c.id: c.status for case, checks in verdict.groups for c in checks
    }
    lists = {
        key: [name for name, status in results.items() if status in wanted] for key, wanted in _LISTS.items()
    }
    loosened = [f"{case.name}/{check}" for case in verdict.cases for check in case.loosened]
    loosened = [name for name in loosened if name in lists["passedTests"]]
    lists["passedTests"] = [name for name in lists["passedTests"] if name not in loosened]
    lists["warnedTests"] += loosened
    lists["warnedTests"] += [f"{case.name}/{check}" for case in verdict.dropped for check in case.failed]
    configuration: list[dict[str, Any]] = [
        {"name": " ".join(config.quick_start), "digest": {"sha256": digest_of(config.quick_start)}}
        if config.quick_start
        else {"name": config.path.name, "digest": {"sha256": sha256_of(config.path)}}
    ]
    if origin:
        configuration.append({"name": origin.repository, "digest": {"gitCommit": origin.commit}})
    warned = lists["warnedTests"] or verdict.untested or verdict.dropped
    predicate = {
        "result": "FAILED" if verdict.status != "passed" else "WARNED" if warned else "PASSED",
        "configuration": configuration,
        **({"url": origin.url} if origin and origin.url else {}),
        **lists,
        "notApplicableTests": [name for name, status in results.items() if status == "not-applicable"],
        "judged": {case.name: case.judged.model_dump() for case in verdict.cases if case.judged},
        "changed": {case.name: case.changed.model_dump() for case in verdict.cases if case.changed},
        "untestedFiles": _described(verdict.untested),
        "droppedCases": [case.model_dump() for case in verdict.dropped],
    }
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": _described(verdict.candidates),
        "predicateType": "https://in-toto.io/attestation/test-result/v0.1",
        "predicate": predicate,
    }
    return json.dumps(statement, indent=1) + "\n"
