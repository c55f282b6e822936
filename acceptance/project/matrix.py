"""`plan`: the cases as a GitHub job matrix."""

import math
from typing import Any

from acceptance.contracts.config import Case, RunnerGroup
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile

_ON_GPUS = ["self-hosted", "gpu"]
_LAUNCHES = {"smoke": 2, "standard": 2, "full": 6}
_SETUP_SECONDS = 3600
HOSTED_MINUTES, _MOST_MINUTES = 6 * 60, 5 * 24 * 60
_MOST_JOBS = 256


def _seconds(case: Case, gpu_wait: float) -> float:
    """Beyond every limit of the run's own, so that the run ends itself, and leaves a verdict."""
    launches = 1 if case.serve else _LAUNCHES[case.depth] + (case.overfit is not None)
    launches += 2 * len(case.perf.lengths) if case.perf else 0
    leases = 2 if case.device == "cuda" or case.nodes > 1 else int(case.needs.host_memory > 0)
    own = leases * gpu_wait + _SETUP_SECONDS + case.stall + launches * case.timeout
    sides = 1 if case.forbids_releases and not case.baseline else 2
    return sides * (own + case.timeout)  # Each side may be repeated, and any failure is tried on a release.


def _runner(name: str, cases: list[Case]) -> list[str] | dict[str, Any]:
    asked = [case.runs_on or _ON_GPUS * (case.device == "cuda" or case.nodes > 1) for case in cases]
    every = (label for one in asked for label in (one.labels if isinstance(one, RunnerGroup) else one))
    labels = list(dict.fromkeys(every))
    groups = {one.group for one in asked if isinstance(one, RunnerGroup) and one.group}
    if len(groups) > 1:
        raise UsageError(
            f"cases.{name}: it and a case that it needs name two runner groups.", "Name the same."
        )
    if groups:
        return {"group": groups.pop()} | ({"labels": labels} if labels else {})
    return labels or ["ubuntu-latest"]


def job_matrix(config: ConfigFile, names: tuple[str, ...], gpu_wait: float) -> dict[str, Any]:
    cases = config.select(names)

    def entry(name: str) -> dict[str, Any]:
        """A job also runs the cases that its own needs."""
        own = list(config.with_needed((name,)).values())
        runner, seconds = _runner(name, own), sum(_seconds(case, gpu_wait) for case in own)
        is_hosted = isinstance(runner, list) and all(label.startswith("ubuntu-") for label in runner)
        minutes = min(math.ceil(seconds / 60), HOSTED_MINUTES if is_hosted else _MOST_MINUTES)
        return {"case": name, "runs-on": runner, "timeout-minutes": minutes}

    if len(cases) > _MOST_JOBS:
        raise UsageError(
            f"A matrix holds {_MOST_JOBS} jobs, and there are {len(cases)} cases.", "Choose some with --case."
        )
    return {"include": [entry(name) for name in cases]}
