"""Stops all ranks before an update that a NaN or an infinity would spoil."""

import os
import sys
from typing import Literal

from .. import wire
from ..recorder import Recorder, names
from ..trainers import Statement
from .anomalies import Anomalies
from .votes import Votes

_EXIT = 70


class NonFiniteStop:
    def __init__(self, recorder: Recorder, statement: Statement, votes: Votes) -> None:
        self.anomalies = Anomalies()
        self._recorder = recorder
        self._statement = statement
        self._votes = votes

    def note(self, step: int, where: Literal["loss", "gradient"], value: float, tensors: list[str]) -> None:
        if self._recorder.facts.non_finite:
            return
        source = self.anomalies.first or {}
        found = wire.NonFinite(step=step, where=where, value=value, tensors=names(tensors), **source)
        self._recorder.write(non_finite=found)

    def stop_if_any_rank_has_one(self, step: int) -> None:
        if not self._votes.largest(f"step-{step}", bool(self._recorder.facts.non_finite)):
            return
        self._recorder.write(state="non-finite", trainer=self._statement.report)
        print(f"train-acceptance: a value is not finite; stopping before update {step}", flush=True)
        sys.stderr.flush()
        self._votes.largest("stopping", True)  # The launcher ends all ranks as soon as one has exited.
        os._exit(_EXIT)
