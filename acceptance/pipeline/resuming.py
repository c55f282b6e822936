"""`run --resume`: keeps the cases that an unfinished run passed."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from acceptance.cache import cache_folder
from acceptance.checks.judge import case_facts, judge_run, needs_no_new_launch
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import Origin
from acceptance.errors import UsageError
from acceptance.pipeline.workspace import remove
from acceptance.scheduling.lock_folder import is_locked
from acceptance.storage import BASELINE, EARLIER, RESERVE, UnreadableError, read_evidence

_OF_A_RUN = ("cases", BASELINE, "verdict.json", "junit.xml", "report.html", "run.json")


@dataclass(frozen=True)
class Resumption:
    """The tries so far share one run id, which their rank files carry."""

    output: Path
    tries: dict[Path, Evidence]
    """By their folders, once the last has been set aside."""

    @property
    def run_id(self) -> str:
        return next(iter(self.tries.values())).run.run_id

    def set_aside(self) -> None:
        """Nothing is deleted, so a resume that is cut short in turn loses nothing."""
        if (self.output / "run.json").exists():
            (folder := list(self.tries)[-1]).mkdir(parents=True, exist_ok=True)
            for name in (name for name in _OF_A_RUN if (self.output / name).exists()):
                (self.output / name).rename(folder / name)

    @property
    def passed(self) -> list[str]:
        """The cases that some try passed, under its own policy."""
        verdicts = (case for evidence in self.tries.values() for case in judge_run(evidence).cases)
        return list(dict.fromkeys(case.name for case in verdicts if case.status == "passed"))

    def keep(self, plan: CasePlan, identity: str, is_stale: Callable[[CasePlan], object]) -> bool:
        """Whether the case had passed with that identity. If so, its evidence is in place again."""
        for folder, evidence in self.tries.items():
            for before in (one for one in evidence.run.cases if one.name == plan.name):
                facts = case_facts(evidence, before, plan.policy)
                if facts.identity != identity or is_stale(before) or not needs_no_new_launch(facts):
                    continue
                for place in _places(plan):
                    if (folder / place).is_dir():
                        shutil.copytree(folder / place, self.output / place)
                plan.identity, plan.inputs = identity, before.inputs
                plan.audit = before.audit or evidence.run.environments[before.environment].after
                return True
        return False

    def discard(self, plan: CasePlan) -> None:
        """Undoes `keep`."""
        for place in _places(plan):
            remove(self.output / place)


def _places(plan: CasePlan) -> list[Path]:
    """A release's side that is not timed is run later, or taken from the cache."""
    timed = [Path(BASELINE, "cases", plan.name)] if plan.settings.baseline else []
    return [Path("cases", plan.name), *timed]


def _recover(output: Path, unfinished: Path) -> None:
    """From a run that was killed as it claimed the folder, or as it set the last try aside there."""
    if is_locked(output / RESERVE):
        raise UsageError(f"--resume: the run in {output} is still going.", "Wait for it to end.")
    (output / RESERVE).unlink(missing_ok=True)
    for name in _OF_A_RUN:
        if (unfinished / name).exists() and not (output / name).exists():
            (unfinished / name).rename(output / name)


def _was_rejected(evidence: Evidence) -> bool:
    """A launch that is too slow or too large counts once it is repeated, which a kill may have prevented."""
    verdict = judge_run(evidence)
    cut_short = {plan.name for plan in evidence.run.cases if plan.inputs and not plan.audit}
    unconfirmed = [
        check
        for case, checks in verdict.groups
        for check in checks
        if check.status == "failed" and case in cut_short and check.id.startswith(("perf.", "baseline."))
    ]
    failures = sum(check.status == "failed" for _, checks in verdict.groups for check in checks)
    only_unconfirmed = bool(unconfirmed) and len(unconfirmed) == failures
    return verdict.status == "rejected" and not only_unconfirmed


def resumption(output: Path, origin: Origin | None) -> Resumption | None:
    """None if there is nothing to resume."""
    aside = sorted(path.parent for path in output.glob(f"{EARLIER}/*/run.json"))
    places = {folder: folder for folder in aside}
    next_folder = output / EARLIER / f"{len(aside) + 1:03}"
    if output.is_dir():
        _recover(output, next_folder)
    if (output / "run.json").exists():
        places[next_folder] = output
    try:
        tries = {folder: read_evidence(source) for folder, source in places.items()}
    except UnreadableError as error:
        raise UsageError(f"--resume: in {output}, {error}.", "Give --output a new folder.") from None
    for run, evidence in ((evidence.run, evidence) for evidence in tries.values()):
        if is_locked(cache_folder() / "runs" / f"{run.run_id}.lock"):
            raise UsageError(f"--resume: the run in {output} is still going.", "Wait for it to end.")
        if (run.origin and run.origin.commit) != (origin and origin.commit):
            raise UsageError(
                f"--resume: the run in {output} is of another commit.", "Give --output a new folder."
            )
        if _was_rejected(evidence):
            raise UsageError(
                f"--resume: the run in {output} was rejected, and that stands.",
                "Fix the cause, and give --output a new folder.",
            )
    return Resumption(output, tries) if tries else None
