"""`plan`: the cases as a GitHub job matrix."""

import math
from collections.abc import Mapping
from typing import Any

from acceptance.contracts.config import Case
from acceptance.errors import UsageError

_RUNNERS = {"cuda": ["self-hosted", "gpu"], "cpu": ["ubuntu-latest"]}
_LAUNCHES = {"smoke": 1, "standard": 1, "full": 5}
_SETUP_SECONDS = 3600
_MOST_MINUTES = 5 * 24 * 60
_MOST_JOBS = 256


def _minutes(case: Case, gpu_wait: float) -> int:
    """Beyond every limit of the run's own, so that the run ends itself, and leaves a verdict."""
    launches = _LAUNCHES[case.depth] + (case.overfit is not None)
    leases = 2 if case.device == "cuda" else int(case.needs.host_memory > 0)
    seconds = _SETUP_SECONDS + case.stall + leases * gpu_wait + launches * case.timeout
    return min(math.ceil(seconds / 60), _MOST_MINUTES)


def job_matrix(cases: Mapping[str, Case], gpu_wait: float) -> dict[str, Any]:
    if len(cases) > _MOST_JOBS:
        raise UsageError(
            f"A matrix holds {_MOST_JOBS} jobs, and there are {len(cases)} cases.", "Choose some with --case."
        )
    return {
        "include": [
            {
                "case": name,
                "runs-on": case.runs_on or _RUNNERS[case.device],
                "timeout-minutes": _minutes(case, gpu_wait),
            }
            for name, case in cases.items()
        ]
    }
