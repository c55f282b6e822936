"""`runner status`, `drain`, `resume` and `upgrade`: the runners that are installed on this host."""

import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from acceptance.errors import UsageError
from acceptance.host.registration import Registration
from acceptance.host.service import Service, Step
from acceptance.redaction import Redactor
from acceptance.scheduling.signals import checkpoint

_POLL_SECONDS = 3.0

Activity = Literal["idle", "working", "draining", "drained", "starting", "failing", "stopped"]


class RunnerStatus(BaseModel):
    name: str
    url: str
    state: Activity
    job: str | None
    since: datetime | None
    error: str | None

    def __str__(self) -> str:
        since = f" since {self.since:%Y-%m-%d %H:%M} UTC" if self.since else ""
        detail = self.job or self.error
        return f"{self.name} ({self.url}): {self.state}{since}{f': {detail}' if detail else ''}"


def _is_stopped(service: Service) -> bool:
    """As far as systemd says. A staged service has none to ask."""
    if not service.is_live:
        return False
    words = ["systemctl", "is-active", service.unit.name]
    return subprocess.run(words, capture_output=True, text=True).stdout.strip() in ("inactive", "failed")


def _activity(registration: Registration, *, is_stopped: bool) -> Activity:
    state = registration.state
    is_up = not is_stopped and bool(registration.job or state.runner_id is not None)
    if registration.is_drained:
        return "draining" if is_up else "drained"
    if is_stopped:
        return "stopped"
    if is_up:
        return "working" if registration.job else "idle"
    return "failing" if state.failures else "starting"


@dataclass(frozen=True)
class Fleet:
    root: Path
    redact: Redactor
    name: str | None = None
    """Of one runner, or else all."""

    @property
    def services(self) -> list[Service]:
        folder = Service("any", self.root).folder.parent
        names = sorted(path.parent.name for path in folder.glob("*/runner.json"))
        if chosen := [Service(name, self.root) for name in names if self.name in (None, name)]:
            return chosen
        which = f" named {self.name}" if self.name else ""
        raise UsageError(f"No runner{which} is installed.", f"See {folder}.")

    def _status(self, service: Service) -> RunnerStatus:
        registration = Registration(service.settings_file, self.redact)
        activity = _activity(registration, is_stopped=_is_stopped(service))
        job, since = None, None
        if activity in ("working", "draining", "idle"):
            job, since = registration.job or (None, registration.state.registered)
        return RunnerStatus(
            name=service.name,
            url=registration.settings.url,
            state=activity,
            job=job,
            since=datetime.fromtimestamp(since, timezone.utc) if since else None,
            error=registration.state.error if activity == "failing" else None,
        )

    def statuses(self) -> list[RunnerStatus]:
        return [self._status(service) for service in self.services]

    def drain(self, *, wait: bool) -> Iterator[str]:
        for service in self.services:
            service.ensure_allowed()
            service.drained_file.touch()
        self._stop_the_idle()
        yield from map(str, self.statuses())
        if wait and self._is_draining():
            yield "Waiting for the running jobs to end."
            while self._is_draining():
                checkpoint()
                time.sleep(_POLL_SECONDS)
                self._stop_the_idle()  # A job that had been assigned may be cancelled before it starts.
            yield "All are drained."

    def _stop_the_idle(self) -> None:
        for service in self.services:
            if Registration(service.settings_file, self.redact).withdraw():
                _carry_out(service.systemctl("stop", service.unit.name))

    def _is_draining(self) -> bool:
        return any(status.state == "draining" for status in self.statuses())

    def resume(self) -> Iterator[str]:
        yield from map(_resume, self.services)

    def upgrade(self, source: str) -> Iterator[str]:
        """The hooks of a running job use the installed code, so it is replaced only once none is running."""
        serving = [service for service in self.services if not service.drained_file.exists()]
        python = (sys.executable, "-I", "-m")
        steps = [
            Step(
                command=(*python, "pip", "install", "--quiet", "--upgrade", "--force-reinstall", "--", source)
            ),
            Step(command=(*python, "acceptance", "runner", "refresh", "--root", str(self.root))),
        ]
        try:
            yield from self.drain(wait=True)
            yield "Installing."
            _carry_out(steps)
        finally:
            resumed = [_resume(service) for service in serving]
        yield from resumed


def _carry_out(steps: list[Step]) -> None:
    for step in steps:
        step.carry_out()


def _resume(service: Service) -> str:
    service.ensure_allowed()
    service.drained_file.unlink(missing_ok=True)
    _carry_out(service.systemctl("start", "--no-block", service.unit.name))
    return f"{service.name} takes jobs again."
