"""Just-in-time registration. The unit runs this as root, so the token never reaches the runner's user."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from acceptance.errors import AcceptanceError, RunnerError, UsageError
from acceptance.host.github import GitHub
from acceptance.redaction import Redactor
from acceptance.storage import UnreadableError, read_document, read_regular, write_document

DRAINED = "drained"
"""The name of a file beside a runner's settings. While it is there, the runner takes no job."""

_LONGEST_PAUSE = 300
_SHORT_LIFE_SECONDS = 60
_REMOVED, _GONE, _BUSY = 204, 404, 422


class RunnerSettings(BaseModel):
    name: str
    url: str
    api_url: str
    labels: list[str]
    group: int
    token_file: Path
    uid: int
    state: Path
    """A folder that only root can write to."""


class RunnerState(BaseModel):
    runner_id: int | None = None
    registered: float = 0
    failures: int = 0
    error: str | None = None
    """Why the last registration failed."""


class Registration:
    def __init__(self, settings_file: Path, redact: Redactor) -> None:
        try:
            self.settings = read_document(settings_file, RunnerSettings)
        except UnreadableError as error:
            raise UsageError(f"{error}.", "Run 'train-acceptance runner install' again.") from None
        self._redact = redact
        self._github = GitHub(self.settings.url, self.settings.api_url, self.settings.token_file, redact)
        self._drained = settings_file.with_name(DRAINED)
        self._file = self.settings.state / "state.json"
        try:
            self.state = read_document(self._file, RunnerState)
        except UnreadableError:
            self.state = RunnerState()

    def _save(self) -> None:
        write_document(self._file, self.state)

    @property
    def pause(self) -> float:
        """run.sh exits with 0 after most fatal errors, so systemd cannot tell that it should slow down."""
        return float(min(2**self.state.failures, _LONGEST_PAUSE)) if self.state.failures else 0

    @property
    def is_drained(self) -> bool:
        return self._drained.exists()

    @property
    def job(self) -> tuple[str, float] | None:
        """What the hook wrote of the job that is running, and when."""
        path = self.settings.state / "job"
        with suppress(OSError):
            if text := read_regular(path, 2**20).decode(errors="replace").strip():
                return text, path.stat().st_mtime
        return None

    def _hand_over(self, name: str, content: str, mode: int) -> None:
        path = self.settings.state / name
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            os.fchown(file.fileno(), self.settings.uid, -1)
            file.write(content)

    def _generate(self, name: str) -> tuple[int, str]:
        body = {
            "name": name,
            "runner_group_id": self.settings.group,
            "labels": self.settings.labels,
            "work_folder": "_work",
        }
        path = f"{self._github.scope}/actions/runners/generate-jitconfig"
        reply = self._github.call("POST", path, (201,), body)
        try:
            return int(reply.json()["runner"]["id"]), str(reply.json()["encoded_jit_config"])
        except (ValueError, KeyError, TypeError):
            raise RunnerError("GitHub's answer holds no runner config.", "Check --api-url.") from None

    def _ensure_not_drained(self) -> None:
        if self.is_drained:
            raise RunnerError("The runner is drained.", "'train-acceptance runner resume' starts it again.")

    def register(self) -> str:
        state = self.state
        self._ensure_not_drained()
        name = f"{os.uname().nodename.partition('.')[0][:24]}-{self.settings.name}-{secrets.token_hex(3)}"
        state.failures += 1  # Until the runner is seen to have worked.
        self._save()
        try:
            state.runner_id, config = self._generate(name)
        except AcceptanceError as error:
            state.error = self._redact(str(error))
            self._save()
            raise
        state.registered, state.error = time.time(), None
        self._save()
        self._ensure_not_drained()  # A drain that came meanwhile found no runner to withdraw.
        self._hand_over("jitconfig", config, 0o600)
        self._hand_over("job", "", 0o644)
        return name

    def _delete(self, accepted: tuple[int, ...]) -> int:
        path = f"{self._github.scope}/actions/runners/{self.state.runner_id}"
        return self._github.call("DELETE", path, accepted).status_code

    def withdraw(self) -> bool:
        """Whether the runner was idle. GitHub removes none that has a job, so no job can slip in between."""
        if self.job or self.state.runner_id is None or self._delete((_REMOVED, _GONE, _BUSY)) != _REMOVED:
            return False
        self.state.runner_id, self.state.failures = None, 0
        self._save()
        return True

    def deregister(self) -> None:
        """A runner that did a job is gone already. One that was stopped, or that crashed, is removed."""
        state = self.state
        for name in ("jitconfig", "job"):
            (self.settings.state / name).unlink(missing_ok=True)
        if state.runner_id is None:
            return
        try:
            did_a_job = self._delete((_REMOVED, _GONE)) == _GONE
            if did_a_job or time.time() - state.registered > _SHORT_LIFE_SECONDS:
                state.failures = 0
        finally:
            state.runner_id = None  # GitHub drops an ephemeral runner that stays offline.
            self._save()
