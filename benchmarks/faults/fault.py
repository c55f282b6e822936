"""One broken candidate, and how to put it before the gate."""

import dataclasses
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from acceptance.checks.catalog import CASE_CHECKS
from acceptance.contracts.verdict import CheckResult
from benchmarks.stacks import cases, kt
from benchmarks.stacks.nvml import WORKING, ScriptedGpus
from benchmarks.stacks.wheels import TRAINER_STACK, Edit, append, plant, released

_OPT_INS = ("overfit", "holdout", "perf", "budgets", "baseline")


def around(target: str, body: str) -> Edit:
    """Replaces the function `target`. The body sees `original`, `args`, `kwargs`, `self` and `RANK`."""
    return append(
        "def _plant(original):\n"
        "    import functools, os, torch\n"
        "    RANK = int(os.environ.get('RANK', 0))\n"
        "    @functools.wraps(original)\n"
        "    def planted(*args, **kwargs):\n"
        "        self = args[0] if args else None\n"
        f"{textwrap.indent(textwrap.dedent(body).strip(), ' ' * 8)}\n"
        "    return planted\n"
        f"{target} = _plant({target})"
    )


def after(target: str, change: str) -> Edit:
    """Lets the function run, then applies `change`, which may rebind `result`."""
    return around(target, f"result = original(*args, **kwargs)\n{change}\nreturn result")


@dataclass(frozen=True)
class Fault:
    name: str
    check: str
    """The check that names the cause."""
    wheel: str | Callable[[Path], Path]
    """A released version, or a function that makes a wheel in a folder."""
    edits: Mapping[str, Edit] = field(default_factory=dict)
    case: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, Any] | None = None
    keep_record: bool = False
    gpus: str = ""
    only_at: str = ""
    """A depth at which `check` must reject it."""
    says: str = ""
    """What the message of `check` must hold."""
    mended_in: str = ""
    """For a released fault: the release without it."""
    control: Mapping[str, Any] | None = None
    """For one that no release mends: what to change in the case, so that it does not show."""
    status: str = "failed"
    """That of `check`. With not-run, it keeps the gate shut and blames nobody."""
    others: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Cases that its own names under `same-as`."""

    def is_caught_by(self, result: CheckResult) -> bool:
        if result.id == self.check:
            return result.status == self.status and self.says in result.message
        return result.status == "failed"

    @property
    def healthy(self) -> "Fault":
        """The same settings without the fault."""
        case = {**self.case, **(self.control or {})}
        # As a file, it has the same last release as the edited wheel.
        edits = {"METADATA": lambda text: text} if self.edits else {}
        return dataclasses.replace(self, wheel=self.mended_in or self.wheel, edits=edits, case=case)

    @property
    def depths(self) -> tuple[str, ...]:
        """`check` must reject it at the last."""
        if self.only_at:
            return (self.only_at,)
        return ("smoke", "full" if CASE_CHECKS.get(self.check) == "full" else "standard")

    def environment_section(self) -> Mapping[str, Any]:
        own = Requirement(self.wheel).name if isinstance(self.wheel, str) else None
        others = [pin for pin in TRAINER_STACK if Requirement(pin).name != own]
        return {"requirements": others} if self.environment is None else self.environment

    def _candidate(self, folder: Path) -> list[str | Path]:
        if isinstance(self.wheel, str) and not self.edits:
            return ["--from-index", self.wheel]
        wheel = released(self.wheel) if isinstance(self.wheel, str) else self.wheel(folder / "made")
        if self.wheel in kt.WHEELS:
            kt.lay_out(folder, [self.case["model"]])
        return ["--wheel", plant(wheel, self.edits, folder / "dist", keep_record=self.keep_record).parent]

    def run(self, folder: Path, depths: tuple[str, ...]) -> int:
        """One case for each depth, named after it. Opt-in checks go with the deepest only."""
        shallow = {key: value for key, value in self.case.items() if key not in _OPT_INS}
        chosen = {
            depth: {**(self.case if depth == depths[-1] else shallow), "depth": depth} for depth in depths
        }
        variables = ScriptedGpus(folder, self.gpus).that_work() if self.gpus else {}
        environment = {**self.environment_section(), **(WORKING if self.gpus else {})}
        cases.write_config(folder, environment, {**self.others, **chosen})
        return cases.run(folder, self._candidate(folder), variables)
