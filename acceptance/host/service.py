"""`runner install` and `runner uninstall`: the files of one runner's systemd service."""

import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from acceptance.errors import RunnerError, UsageError
from acceptance.host.github import default_api_url, read_token
from acceptance.host.registration import DRAINED, RunnerSettings
from acceptance.storage import write_atomically

_SCRIPTS = ("start.sh", "job-started.sh", "job-completed.sh")
# These go into a unit and into scripts, each with quoting rules of its own.
_PLAIN_PATH = re.compile(r"/[\w@+./-]*")


@dataclass(frozen=True)
class Step:
    """A file to write or remove, or else a command."""

    path: Path | None = None
    content: str | None = None
    command: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.path is None:
            return f"run {shlex.join(self.command)}"
        return f"{'remove' if self.content is None else 'write'} {self.path}"

    def carry_out(self) -> None:
        if self.path is None:
            result = subprocess.run(self.command, capture_output=True, text=True, check=False)
            if result.returncode:
                raise RunnerError(f"{shlex.join(self.command)} failed: {result.stderr.strip()}")
        elif self.content is None:
            self.path.unlink(missing_ok=True)
            with suppress(OSError):
                if self.path.parent.parent.name == "runners":
                    self.path.parent.rmdir()
        else:
            write_atomically(self.path, self.content)
            self.path.chmod(0o755 if self.path.suffix == ".sh" else 0o644)


def _kit_file(name: str, values: dict[str, object]) -> str:
    here = Path(__file__).parent
    kit = here / "kit" if (here / "kit").is_dir() else here.parents[1] / "runner"  # The latter in a checkout.
    return re.sub(
        r"@([A-Z_]+)@", lambda match: str(values[match[1]]), (kit / name).read_text(encoding="utf-8")
    )


def _writable_by(user: pwd.struct_passwd, path: Path) -> Path | None:
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    for place in (path, *path.parents, path.resolve(), *path.resolve().parents):
        status = place.stat()
        shared = status.st_mode & 0o002 or (status.st_mode & 0o020 and status.st_gid in groups)
        if status.st_uid == user.pw_uid or (shared and not status.st_mode & 0o1000):
            return place
    return None


def _refusal(user: pwd.struct_passwd, *command: str | Path) -> str | None:
    """Why the command fails when this user runs it."""
    try:
        result = subprocess.run(
            command,
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            cwd="/",
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return error.strerror
    return (result.stderr.splitlines() or ["it fails"])[-1] if result.returncode else None


def _ensure_runnable(user: pwd.struct_passwd, runner: Path, scripts: Path) -> None:
    """Tries what the service does as the runner's user. Only root can."""
    if os.geteuid():
        return
    name, kit = user.pw_name, (sys.executable, "-I", "-m", "acceptance")
    if cause := _refusal(user, *kit, "--version"):
        raise UsageError(
            f"{name} cannot run {sys.executable} -m acceptance, as the job hooks must: {cause}.",
            "Install it in /opt/train-acceptance, under umask 022, with a Python outside root's home.",
        )
    if cause := _refusal(user, *kit, "runner", "variables"):
        raise UsageError(f"{name} cannot use the host settings: {cause}", f"Let {name} read them.")
    if _refusal(user, "test", "-w", runner):
        raise UsageError(f"{name} cannot write to {runner}.", f"Unpack the runner as {name}.")
    nearest = next(folder for folder in (scripts, *scripts.parents) if folder.exists())
    if _refusal(user, "test", "-x", nearest):
        raise UsageError(
            f"{name} cannot reach {nearest}, below which the job hooks go.",
            "Give it and its parents mode 0755. The token's own mode protects it.",
        )


def _account(name: str, token_file: Path) -> pwd.struct_passwd:
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise UsageError(f"There is no user {name}.", f"Make one: useradd --create-home {name}") from None
    if user.pw_uid == 0:
        raise UsageError("Jobs must not run as root, who can read the token.", "Give --user another account.")
    read_token(token_file)
    if token_file.stat().st_mode & 0o077 or _writable_by(user, token_file):
        raise UsageError(
            f"Jobs could read or replace {token_file}.",
            "Keep it in a folder of root's, owned by root, with mode 0600.",
        )
    for code in (Path(sys.executable), Path(__file__)):
        if place := _writable_by(user, code):
            raise UsageError(
                f"{name} can change {place}, which the service would run as root.",
                "Install train-acceptance as root, in a place like /opt/train-acceptance.",
            )
    return user


def _check_url(option: str, url: str, path: str) -> None:
    parts = urlsplit(url)
    secure = parts.scheme == "https" or (parts.scheme, parts.hostname) in (
        ("http", "127.0.0.1"),
        ("http", "localhost"),
    )
    if not (secure and parts.hostname and not parts.username and re.fullmatch(path, parts.path)):
        like = (
            "https://github.com/ORG or https://github.com/ORG/REPO"
            if option == "--url"
            else "https://HOST/api/v3"
        )
        raise UsageError(f"{option} {url} cannot be used.", f"Write it like {like}.")


@dataclass(frozen=True)
class Service:
    name: str
    root: Path
    """Where the files go. Anywhere but /, systemd is left alone."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,31}", self.name, re.ASCII):
            raise UsageError(
                f"{self.name!r} cannot name a service.", "Use up to 32 letters, digits, '_' or '-'."
            )

    @property
    def unit(self) -> Path:
        return self.root / f"etc/systemd/system/train-acceptance-runner-{self.name}.service"

    @property
    def folder(self) -> Path:
        return self.root / "etc/train-acceptance/runners" / self.name

    @property
    def settings_file(self) -> Path:
        return self.folder / "runner.json"

    @property
    def drained_file(self) -> Path:
        return self.folder / DRAINED

    @property
    def is_live(self) -> bool:
        return self.root == Path("/")

    @property
    def runner_folder(self) -> Path:
        """Of a service that is installed."""
        return Path(re.findall(r"(?m)^WorkingDirectory=(.*)$", self.unit.read_text(encoding="utf-8"))[0])

    @property
    def _needrestart(self) -> Path:
        return self.root / f"etc/needrestart/conf.d/train-acceptance-runner-{self.name}.conf"

    def systemctl(self, *words: str) -> list[Step]:
        return [Step(command=("systemctl", *words))] if self.is_live else []

    def settings(
        self,
        url: str,
        api_url: str | None,
        token_file: Path,
        user: str,
        runner: Path,
        labels: list[str],
        group: int,
    ) -> RunnerSettings:
        """Checks all that can be checked without GitHub."""
        url = url.rstrip("/").removesuffix(".git")
        _check_url("--url", url, r"(/[\w.-]+){1,2}")
        _check_url("--api-url", api_url := (api_url or default_api_url(url)).rstrip("/"), r"[\w/.-]*")
        if not (runner / "run.sh").is_file():
            raise UsageError(f"{runner} has no run.sh.", "Unpack GitHub's actions-runner archive there.")
        if (dependencies := runner / "bin/installdependencies.sh").exists() and not find_library("icuuc"):
            raise RunnerError("The runner needs libicu, which this machine lacks.", f"Run {dependencies}.")
        for path in (runner, self.folder, Path(sys.executable)):
            if not _PLAIN_PATH.fullmatch(str(path)):
                raise UsageError(
                    f"The path {path} cannot go into a unit.", "Use one without spaces or symbols."
                )
        for other in set(self.unit.parent.glob("train-acceptance-runner-*.service")) - {self.unit}:
            if f"WorkingDirectory={runner}\n" in other.read_text(encoding="utf-8"):
                raise UsageError(f"{other.name} uses {runner} already.", "Unpack a copy for each runner.")
        account = _account(user, token_file)
        _ensure_runnable(account, runner, self.folder)
        return RunnerSettings(
            name=self.name,
            url=url,
            api_url=api_url,
            labels=list(dict.fromkeys(["self-hosted", *labels])),
            group=group,
            token_file=token_file,
            uid=account.pw_uid,
            state=self.root / "run/train-acceptance" / self.name,
        )

    def files(self, settings: RunnerSettings, runner: Path) -> Iterator[Step]:
        """Each is replaced whole, and systemd restarts nothing, so a running job is left alone."""
        values: dict[str, object] = {"NAME": self.name, "USER": settings.uid, "PYTHON": sys.executable}
        values |= {"RUNNER": runner, "FOLDER": self.folder, "STATE": settings.state}
        yield Step(self.settings_file, settings.model_dump_json(indent=1) + "\n")
        yield from (Step(self.folder / script, _kit_file(script, values)) for script in _SCRIPTS)
        yield Step(self._needrestart, _kit_file("needrestart.conf", values))
        yield Step(self.unit, _kit_file("train-acceptance-runner.service", values))
        yield from self.systemctl("daemon-reload")

    def installation(self, settings: RunnerSettings, runner: Path) -> Iterator[Step]:
        yield from self.files(settings, runner)
        yield from self.systemctl("enable", "--now", self.unit.name)

    def removal(self) -> Iterator[Step]:
        """The token, the runner's folder, the cache and the user stay."""
        if not self.unit.exists() and not self.folder.exists():
            raise UsageError(f"No runner named {self.name} is installed.", f"See {self.folder.parent}.")
        yield from self.systemctl("disable", "--now", self.unit.name) if self.unit.exists() else ()
        yield from (Step(self.unit), Step(self._needrestart))
        yield from (Step(self.folder / name) for name in (DRAINED, "runner.json", *_SCRIPTS))
        yield from self.systemctl("daemon-reload")

    def ensure_allowed(self) -> None:
        if self.is_live and os.geteuid():
            raise UsageError(
                "Changing a system service needs root.", "Use sudo, or look first with --dry-run."
            )
        if self.is_live and not (shutil.which("systemctl") and Path("/run/systemd/system").is_dir()):
            raise RunnerError("systemd is not running on this machine.", "To stage the files, give --root.")
