"""What a check returns, and the words that messages share."""

import math
from collections.abc import Iterable, Sequence

from acceptance.contracts.rank import Names
from acceptance.contracts.verdict import CheckResult, CheckStatus

Mismatch = tuple[str, object, object]
"""What, as observed, as planned."""


class NotRunError(Exception):
    """The facts that a check needs are absent. That blocks a release without blaming the wheel."""


def finding(
    status: CheckStatus,
    message: str,
    *,
    observed: float | str | None = None,
    limit: float | str | None = None,
    ranks: Iterable[int] = (),
    log: Sequence[str] = (),
    log_of: str | None = None,
) -> CheckResult:
    """A result without its id, which the judge fills in."""
    return CheckResult(
        id="",
        status=status,
        message=message,
        observed=observed,
        limit=limit,
        ranks=sorted(set(ranks)),
        log_tail=list(log),
        log_of=log_of if log else None,
    )


def exceeds(value: float, limit: float) -> bool:
    """NaN exceeds every limit."""
    return not value <= limit


def severity(value: float) -> float:
    """A sort key under which NaN is the worst."""
    return math.inf if math.isnan(value) else value


def listing(names: Names, shown: int = 3) -> str:
    first = names.first[:shown]
    return ", ".join(first) + (f" and {names.count - len(first)} more" if names.count > len(first) else "")
