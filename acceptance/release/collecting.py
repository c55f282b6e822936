"""Finds every run below the folders of evidence, and what is left of runs that can no longer be read."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from acceptance.contracts.evidence import Evidence
from acceptance.contracts.run import Origin, RunRecord
from acceptance.contracts.verdict import CaseVerdict, Verdict
from acceptance.errors import UsageError
from acceptance.storage import BASELINE, EARLIER, UnreadableError, read_document, read_evidence, walk


@dataclass(frozen=True)
class FoundRun:
    place: Path
    evidence: Evidence

    def rejection_of(self, case: str) -> CaseVerdict | None:
        """By its own verdict.json. That never opens the gate, but it can show that facts have been lost."""
        with suppress(UnreadableError):
            cases = read_document(self.place / "verdict.json", Verdict).cases
            return next((one for one in cases if (one.name, one.status) == (case, "rejected")), None)
        return None


@dataclass
class Collection:
    runs: list[FoundRun] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def _why_unfit(run: RunRecord, origin: Origin | None) -> str | None:
    if run.source != "files":
        return "tested --from-index versions, not the files to be released"
    if origin is None:
        return None
    if run.origin is None:
        return f"was not made in a workflow of {origin.repository}"
    if (run.origin.repository.lower(), run.origin.commit) != (origin.repository.lower(), origin.commit):
        return (
            f"was made for {run.origin.repository} at {run.origin.commit}, "
            f"not {origin.repository} at {origin.commit}"
        )
    return None


def _is_output(folder: Path, names: list[str]) -> bool:
    """Whether a run wrote this folder, even if its run.json is gone."""
    if "run.json" in names or "verdict.json" in names or {"report.html", "junit.xml"} <= set(names):
        return True
    return any(folder.glob("cases/*/*/launch.json"))


def _outputs(root: Path, unreadable: list[str]) -> list[Path]:
    def note(error: OSError) -> None:
        unreadable.append(f"{error.filename} cannot be opened ({error.strerror})")

    outputs = []
    for folder, subfolders, names in walk(root, note):
        if folder.parent.name == "cases" and "checkpoints" in subfolders:
            subfolders.remove("checkpoints")  # The trainer's own files.
        if _is_output(folder, names):
            outputs.append(folder)
        elif not any(folder.is_relative_to(output) for output in outputs):
            unreadable += [f"{folder / name} leads nowhere" for name in names if not (folder / name).exists()]
    return outputs


def _owner(place: Path) -> Path | None:
    """The output whose baseline or earlier try would lie in this place."""
    if place.name == BASELINE:
        return place.parent
    return place.parent.parent if place.parent.name == EARLIER else None


def _read_outputs(places: list[Path], unreadable: list[str]) -> list[FoundRun]:
    run_ids: dict[Path | None, str] = {}
    runs = []
    for place in places:
        owner = _owner(place)
        try:
            evidence = read_evidence(place)
        except UnreadableError as error:
            if owner not in places:
                unreadable.append(f"in {place}, {error}")
            continue
        run_ids[place] = evidence.run.run_id
        is_part = evidence.run.source == "baseline" or run_ids.get(owner) == evidence.run.run_id
        if not (is_part and owner in places):
            runs.append(FoundRun(place, evidence))
    return runs


def collect(folders: Iterable[Path], origin: Origin | None) -> Collection:
    found = Collection()
    for folder in dict.fromkeys(folders):
        if not folder.is_dir():
            raise UsageError(f"--evidence {folder} is not a folder.", "Name the --output of a run.")
        places = _outputs(folder, found.unreadable)
        if not places and not found.unreadable:
            found.refused.append(f"{folder} holds no run.json")
        for run in _read_outputs(places, found.unreadable):
            if reason := _why_unfit(run.evidence.run, origin):
                found.refused.append(f"{run.place} {reason}")
            else:
                found.runs.append(run)
    return found
