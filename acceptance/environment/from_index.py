"""Takes released versions from an index as candidates."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from acceptance import network
from acceptance.cache import use_entry
from acceptance.environment.installer import Installer, InstallError, Locked
from acceptance.errors import RunnerError, UsageError
from acceptance.storage import sha256_of

_LARGE_WHEEL_BYTES = 2**28
_LATEST = "latest"


def parse_pins(pins: Iterable[str]) -> dict[str, Requirement]:
    parsed: dict[str, Requirement] = {}
    for pin in pins:
        try:
            requirement = Requirement(pin)
        except InvalidRequirement:
            requirement = None
        if requirement and requirement.url == _LATEST:
            requirement.url = None
        elif not requirement or [s.operator for s in requirement.specifier] != ["=="] or "*" in pin:
            raise UsageError(
                f"--from-index {pin}: an exact version is needed.",
                "Write it like peft==0.17.1, or peft@latest.",
            )
        if parsed.setdefault(canonicalize_name(requirement.name), requirement) != requirement:
            raise UsageError(f"--from-index names two versions of {requirement.name}.", "Keep one of them.")
    return parsed


def _credentials(installer: Installer, url: str) -> tuple[str, str] | None:
    """uv leaves credentials out of its lock. They are those of the index on the same host."""
    target = urlsplit(url)
    for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS"):
        for index in map(urlsplit, installer.variables.get(name, "").replace(",", " ").split()):
            if index.username and (index.scheme, index.netloc.rpartition("@")[2]) == target[:2]:
                return unquote(index.username), unquote(index.password or "")
    return None


def _download(installer: Installer, url: str, target: Path) -> None:
    if not url.startswith(("http://", "https://")):
        shutil.copyfile(installer.folder / unquote(urlsplit(url).path), target)
        return
    if installer.offline:
        raise RunnerError(f"{target.name} is not in the cache.", "Run once without --offline.")
    session = network.session()
    session.verify = installer.variables.get("SSL_CERT_FILE", True)
    try:
        reply = session.get(url, auth=_credentials(installer, url), stream=True, timeout=180)
        reply.raise_for_status()
        size = int(reply.headers.get("Content-Length") or _LARGE_WHEEL_BYTES)
        network.save(reply, target, size)
    except requests.RequestException as error:
        raise RunnerError(
            f"Could not download {target.name}: {error}", "Check the index, then run again."
        ) from None


def _fetch(installer: Installer, locked: Locked, cache: Path) -> Path:
    package = locked.package
    if not (locked.url and package.filename):
        raise UsageError(f"--from-index: {package.name} {package.version} has no file for this machine.")
    stored = cache / "candidates" / (package.sha256 or "unhashed") / package.filename
    use_entry(stored.parent, installer.folder)
    if not (stored.is_file() and sha256_of(stored) == package.sha256):
        fresh = installer.folder / package.filename
        _download(installer, locked.url, fresh)
        if package.sha256 not in (None, sha256_of(fresh)):
            raise RunnerError(
                f"The index served {package.filename} with other bytes than it lists.", "Run again."
            )
        stored.parent.mkdir(parents=True, exist_ok=True)
        fresh.replace(stored)
    return stored


def fetch_release(installer: Installer, requirement: str, cache: Path, *, wheels_only: bool = False) -> Path:
    """The newest that fits. InstallError if there is none."""
    (locked,) = installer.resolve([requirement], deps=False, wheels_only=wheels_only)
    return _fetch(installer, locked, cache)


def fetch_pins(installer: Installer, pins: Iterable[Requirement], cache: Path) -> list[Path]:
    try:
        return [fetch_release(installer, f"{pin.name}{pin.specifier}", cache) for pin in pins]
    except InstallError as error:
        raise UsageError(f"--from-index: {error}", "Check the name and the version.") from None
