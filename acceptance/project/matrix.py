"""`plan`: the cases as a GitHub job matrix."""

import math
from typing import Any

from acceptance.contracts.config import Case
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile

_ON_GPUS = ["self-hosted", "gpu"]
_LAUNCHES = {"smoke": 2, "standard": 2, "full": 6}
_SETUP_SECONDS = 3600
_MOST_MINUTES = 5 * 24 * 60
_MOST_JOBS = 256


def _seconds(case: Case, gpu_wait: float) -> float:
    """Beyond every limit of the run's own, so that the run ends itself, and leaves a verdict."""
    launches = 1 if case.serve else _LAUNCHES[case.depth] + (case.overfit is not None)
    launches += 2 * len(case.perf.lengths) if case.perf else 0
    leases = 2 if case.device == "cuda" else int(case.needs.host_memory > 0)
    return leases * gpu_wait + (_SETUP_SECONDS + case.stall + launches * case.timeout) * (
        2 if case.baseline else 1
    )


def job_matrix(config: ConfigFile, names: tuple[str, ...], gpu_wait: float) -> dict[str, Any]:
    cases = config.select(names)

    def labels(name: str) -> list[str]:
        """A server's job also trains its adapter."""
        own = config.with_adapters((name,)).values()
        asked = (label for case in own for label in case.runs_on or _ON_GPUS * (case.device == "cuda"))
        return list(dict.fromkeys(asked)) or ["ubuntu-latest"]

    def minutes(name: str) -> int:
        seconds = sum(_seconds(case, gpu_wait) for case in config.with_adapters((name,)).values())
        return min(math.ceil(seconds / 60), _MOST_MINUTES)

    if len(cases) > _MOST_JOBS:
        raise UsageError(
            f"A matrix holds {_MOST_JOBS} jobs, and there are {len(cases)} cases.", "Choose some with --case."
        )
    return {
        "include": [
            {
                "case": name,
                "runs-on": labels(name),
                "timeout-minutes": minutes(name),
            }
            for name in cases
        ]
    }
