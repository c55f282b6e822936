"""Digests the training state on both sides of a resume, at the same point: just before the next update."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from .. import wire
from ..job import Job
from ..recorder import Recorder
from ..sketches import sketch
from ..tensors import digest
from ..trainers import Statement
from .history import Snapshot
from .votes import Votes

_SKETCH = 128


class Checkpoints:
    def __init__(self, job: Job, recorder: Recorder, statement: Statement, votes: Votes) -> None:
        self._job = job
        self._recorder = recorder
        self._statement = statement
        self._votes = votes

    def before_update(self, snapshot: Snapshot, optimizer_digests: Callable[[], dict[str, str]]) -> None:
        job = self._job
        facts = self._recorder.facts
        has_resumed = job.resume_from is not None and not facts.resumed_state
        is_past_the_save = (job.stop or job.hands_over) and snapshot.facts.number > (job.save_step or 0)
        has_saved = is_past_the_save and not facts.saved_state
        if not (has_resumed or has_saved):
            return
        parts = {"adapter": digest(snapshot.values.values())} | optimizer_digests()
        if self._statement.report:
            parts["step counter"] = str(self._statement.report.reported_steps)
        state = wire.TrainingState(
            step=snapshot.facts.number - 1,
            parts=parts,
            next_gradient=snapshot.facts.grad_digest,
            next_sketch=sketch(snapshot.gradients.items(), _SKETCH),
        )
        if has_resumed:
            self._recorder.write(resumed_state=state)
        if has_saved and job.stop:
            self._wait_for_the_stop(state)
        elif has_saved:
            self._recorder.write(saved_state=state)

    def _wait_for_the_stop(self, state: wire.TrainingState) -> None:
        self._bring_checkpoint()
        self._recorder.write(saved_state=state, state="waiting", trainer=self._statement.report)
        self._recorder.heartbeat("waiting for SIGTERM")
        while True:
            time.sleep(1)

    def _bring_checkpoint(self) -> None:
        """Some trainers save to a folder of their own within the one that they are given."""
        name = f"checkpoint-{self._job.save_step}"
        saved = Path(self._statement.output or self._job.output, name)
        due = Path(self._job.output, name)
        self._votes.largest("saved", True)
        if self._job.rank == 0 and saved.is_dir() and not due.exists():
            shutil.move(saved, due)
