"""Just-in-time registration. The unit runs this as root, so the token never reaches the runner's user."""

import os
import secrets
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel

from acceptance.errors import RunnerError, UsageError
from acceptance.redaction import Redactor
from acceptance.storage import UnreadableError, read_document, write_document

_TIMEOUT_SECONDS = 30
_LONGEST_PAUSE = 300
_SHORT_LIFE_SECONDS = 60
_PERMISSION = (
    "The token needs write access to the repository's administration, or the organisation's runners."
)
_FIXES = {
    401: "Replace the token: it is wrong or has expired.",
    403: _PERMISSION,
    404: f"Check the URL. {_PERMISSION}",
}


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


class _State(BaseModel):
    runner_id: int | None = None
    registered: float = 0
    failures: int = 0


def default_api_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.hostname == "github.com" or str(parts.hostname).endswith(".ghe.com"):
        return f"https://api.{parts.hostname}"
    return f"{parts.scheme}://{parts.netloc}/api/v3"


def read_token(path: Path) -> str:
    try:
        token = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"The token file {path} cannot be read: {error}.", "Check the path.") from None
    if not (token.isascii() and len(token.split()) == 1):
        raise UsageError(f"{path} does not hold a token.", "Put the token in it, and nothing else.")
    return token


class Registration:
    def __init__(self, settings_file: Path, redact: Redactor) -> None:
        try:
            self._settings = read_document(settings_file, RunnerSettings)
        except UnreadableError as error:
            raise UsageError(f"{error}.", "Run 'train-acceptance runner install' again.") from None
        self._redact, self._file = redact, self._settings.state / "state.json"
        try:
            self._state = read_document(self._file, _State)
        except UnreadableError:
            self._state = _State()

    def _call(self, method: str, path: str, accepted: tuple[int, ...], body: Any = None) -> requests.Response:
        token, scope = read_token(self._settings.token_file), urlsplit(self._settings.url).path.strip("/")
        self._redact.learn(token, "TOKEN")

        # As `auth`, or requests would prefer a .netrc in the home of the runner's user.
        def authorise(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {token}"
            return request

        url = f"{self._settings.api_url}/{'repos' if '/' in scope else 'orgs'}/{scope}/actions/runners/{path}"
        headers = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
        try:
            reply = requests.request(
                method,
                url,
                json=body,
                auth=authorise,
                headers=headers,
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise RunnerError(
                f"GitHub could not be reached: {error}.", "The service will try again."
            ) from None
        if reply.status_code not in accepted:
            raise RunnerError(
                f"GitHub answered {reply.status_code} for {scope}: {' '.join(reply.text.split())[:300]}",
                _FIXES.get(reply.status_code, "The service will try again."),
            )
        return reply

    def _save(self) -> None:
        self._settings.state.mkdir(parents=True, exist_ok=True)
        write_document(self._file, self._state)

    @property
    def pause(self) -> float:
        """run.sh exits with 0 after most fatal errors, so systemd cannot tell that it should slow down."""
        return float(min(2**self._state.failures, _LONGEST_PAUSE)) if self._state.failures else 0

    def register(self) -> str:
        settings, state = self._settings, self._state
        name = f"{os.uname().nodename.partition('.')[0][:24]}-{settings.name}-{secrets.token_hex(3)}"
        state.failures += 1  # Until the runner is seen to have worked.
        self._save()
        body = {
            "name": name,
            "runner_group_id": settings.group,
            "labels": settings.labels,
            "work_folder": "_work",
        }
        reply = self._call("POST", "generate-jitconfig", (201,), body)
        try:
            state.runner_id, config = (
                int(reply.json()["runner"]["id"]),
                str(reply.json()["encoded_jit_config"]),
            )
        except (ValueError, KeyError, TypeError):
            raise RunnerError("GitHub's answer holds no runner config.", "Check --api-url.") from None
        state.registered = time.time()
        self._save()
        handover = settings.state / "jitconfig"
        handover.unlink(missing_ok=True)
        with os.fdopen(os.open(handover, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            os.fchown(file.fileno(), settings.uid, -1)
            file.write(config)
        return name

    def deregister(self) -> None:
        """A runner that did a job is gone already. One that was stopped, or that crashed, is removed."""
        state = self._state
        (self._settings.state / "jitconfig").unlink(missing_ok=True)
        if state.runner_id is None:
            return
        did_a_job = self._call("DELETE", str(state.runner_id), (204, 404)).status_code == 404
        if did_a_job or time.time() - state.registered > _SHORT_LIFE_SECONDS:
            state.failures = 0
        state.runner_id = None
        self._save()
