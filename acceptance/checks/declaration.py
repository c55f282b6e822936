"""`@check`: all that is known about one check, beside its function."""

from collections.abc import Callable
from typing import Any, Literal

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.reads import Read
from acceptance.checks.specification import DECLARED, Check
from acceptance.contracts.catalog import Depth
from acceptance.contracts.verdict import CheckResult

Judge = Callable[[CaseFacts], CheckResult]

JUDGES: dict[str, Judge] = {}


def check(
    name: str, depth: Depth | Literal["opt-in"], *reads: str | Read, **more: Any
) -> Callable[[Judge], Judge]:
    def declare(judge: Judge) -> Judge:
        DECLARED[name] = Check(depth, reads, **more)
        JUDGES[name] = judge
        return judge

    return declare
