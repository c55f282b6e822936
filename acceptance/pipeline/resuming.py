"""`run --resume`: keeps the cases that an unfinished run passed."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from acceptance.checks.judge import case_facts, judge_case, judge_run
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import Origin
from acceptance.errors import UsageError
from acceptance.pipeline.workspace import cache_folder
from acceptance.scheduling.lock_folder import is_locked
from acceptance.storage import BASELINE, UnreadableError, read_evidence

EARLIER = "earlier"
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
        (self.output / ".reserve").unlink(missing_ok=True)

    def keep(self, plan: CasePlan, identity: str) -> bool:
        """Whether the case had passed with that identity. If so, its evidence is in place again."""
        for folder, evidence in self.tries.items():
            for before in (one for one in evidence.run.cases if one.name == plan.name):
                facts = case_facts(evidence, before, plan.policy)
                if facts.identity == identity and judge_case(facts).status == "passed":
                    shutil.copytree(folder / "cases" / plan.name, self.output / "cases" / plan.name)
                    plan.identity = identity
                    return True
        return False


def resumption(output: Path, origin: Origin | None) -> Resumption | None:
    """None if there is nothing to resume."""
    aside = sorted(path.parent for path in output.glob(f"{EARLIER}/*/run.json"))
    places = {folder: folder for folder in aside}
    if (output / "run.json").exists():
        places[output / EARLIER / f"{len(aside) + 1:03}"] = output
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
        if judge_run(evidence).status == "rejected":
            raise UsageError(
                f"--resume: the run in {output} was rejected, and that stands.",
                "Fix the cause, and give --output a new folder.",
            )
    return Resumption(output, tries) if tries else None
