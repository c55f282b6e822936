"""Keeps a release's side of a case on the host, so that it is run once."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from acceptance.cache import cache_folder, cache_lock, use_entry
from acceptance.checks.applicability import wanted
from acceptance.checks.launches import launch_problem
from acceptance.contracts.base import Record, digest_of
from acceptance.contracts.plan import TRAIN, CasePlan
from acceptance.environment.inputs import changed_input
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.planning.config_file import ConfigFile
from acceptance.storage import UnreadableError, read_document, read_phase, write_atomically, write_document

_LABEL = "kept.json"


class _Label(Record):
    run_id: str
    plan: CasePlan
    is_deep: bool
    """Whether it has all the launches of the case's depth."""


def _model_times(ready: ReadyCase) -> dict[str, int]:
    """The identity has only the sizes of a folder's large files."""
    if ready.plan.settings.tiny:
        return {}
    return {path.name: path.stat().st_mtime_ns for path in ready.model.iterdir() if path.is_file()}


def _stamp(folder: Path, run_id: str) -> None:
    for path in folder.glob("*/*.json"):
        document = json.loads(path.read_bytes())
        write_atomically(path, json.dumps(document | {"run_id": run_id}, separators=(",", ":")) + "\n")


class KeptSide:
    def __init__(self, ready: ReadyCase, journal: Journal, hardware: str) -> None:
        """`ready` and `journal` are the release's."""
        self._ready = ready
        self._record = record = journal.record
        self._evidence = journal.output.case(ready.plan.name)
        plan = ready.plan
        key = [
            record.identity_of(plan),
            plan.name,
            record.environments[plan.environment].image,
            hardware,
            wanted(plan, TRAIN),
            _model_times(ready),
        ]
        self._entry = cache_folder() / "references" / digest_of(key)
        self._is_deep = False
        use_entry(self._entry, ready.folder)

    def restore(self, config: ConfigFile, *, deep: bool) -> bool:
        """Whether it was there, and is now in the evidence."""
        plan = self._ready.plan
        with cache_lock("references"), suppress(UnreadableError, OSError, ValueError, TypeError):
            label = read_document(self._entry / _LABEL, _Label)
            is_stale = changed_input(label.plan, label.run_id, self._ready.planned, config, resuming=True)
            if is_stale or (deep and not label.is_deep):
                return False
            shutil.copytree(self._entry / "launches", self._evidence)
            _stamp(self._evidence, self._record.run_id)
            if self._is_sound():
                plan.identity = label.plan.identity
                plan.kept_from = label.plan.kept_from or label.run_id
                self._is_deep = label.is_deep
                return True
        shutil.rmtree(self._evidence, ignore_errors=True)
        return False

    def _is_sound(self) -> bool:
        """A crash may have been the host's, so it is tried again the next time."""
        phases = {path.name: read_phase(path) for path in self._evidence.iterdir()}
        for name, phase in phases.items():
            is_whole = len(phase.ranks) == self._ready.plan.settings.world_size(name) and not phase.unreadable
            if not is_whole or launch_problem(phase) or any(facts.errors for facts in phase.ranks.values()):
                return False
        return TRAIN in phases

    def forget(self) -> None:
        with cache_lock("references", exclusive=True):
            shutil.rmtree(self._entry, ignore_errors=True)

    def keep(self, *, deep: bool) -> None:
        if not self._is_sound():
            return
        label = _Label(run_id=self._record.run_id, plan=self._ready.plan, is_deep=deep or self._is_deep)
        with cache_lock("references", exclusive=True), suppress(OSError):  # The next run makes it again.
            shutil.rmtree(self._entry, ignore_errors=True)
            shutil.copytree(self._evidence, self._entry / "launches")
            write_document(self._entry / _LABEL, label)
