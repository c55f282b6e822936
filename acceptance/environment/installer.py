"""Drives uv, and tells its two kinds of failure apart."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import tomli
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from acceptance.cache import use_entry
from acceptance.contracts.config import Environment
from acceptance.contracts.run import LockedPackage
from acceptance.environment.base import SCRIPTS, Base, as_preferences
from acceptance.environment.candidates import best_fit, python_of
from acceptance.environment.container import image_cache
from acceptance.environment.sandbox import Access, Sandbox, readable, writable
from acceptance.environment.variables import installer_variables
from acceptance.errors import RunnerError
from acceptance.planning.config_file import ConfigFile
from acceptance.scheduling.logs import last_lines, ran_out_of_disk
from acceptance.scheduling.processes import Outcome, run_to_end
from acceptance.storage import read_regular, write_atomically

_OUT_OF_REACH = re.compile(
    r"Failed to fetch|Request failed after|error sending request|error decoding response|network timeout"
    r"|[Nn]etwork (was|connectivity is) disabled|could not be queried|HTTP status (client|server) error"
    r"|401 Unauthorized|403 Forbidden|Failed to read `--find-links`|Git operation failed|Hash mismatch"
    r"|Permission denied|Read-only file system"
)
_PACKAGES_AT_FAULT = re.compile(
    r"No solution found|Failed to (download and )?build|Failed to install|[Ii]nvalid (wheel|metadata)"
    r"|wheel is invalid|conflicting URLs|URL dependencies must be|Failed to parse metadata"
)
_NOT_BUILT = re.compile(r"Failed to (download and )?build")
_RELISTING_PAUSES = (0, 1, 5, 15)
"""The seconds before each try at installing what was resolved."""
_COMPILE = """
import compileall, os, sys
sources, share = open(sys.argv[1]).read().splitlines(), min(len(os.sched_getaffinity(0)), 8)
own = next((number for number in range(1, share) if not os.fork()), 0)
for source in sources[own::share]:
    compileall.compile_file(source, quiet=2)
for _ in range(0 if own else share - 1):
    os.wait()
"""
_NAME_FILES = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "SSL_CLIENT_CERT", "GIT_SSL_CAINFO", "NETRC"),
)


def _local_paths(text: str) -> list[Path]:
    """The files among these words, which uv must be able to see from a container."""
    return [Path(unquote(urlsplit(word).path)) for word in text.split() if word.startswith(("/", "file://"))]


class InstallError(Exception):
    """The packages themselves cannot be resolved, built or installed."""


class NoSolutionError(InstallError):
    """No versions on the indexes meet the requirements."""


class BuildError(InstallError):
    """A source distribution does not build on this host."""


@dataclass(frozen=True)
class Locked:
    package: LockedPackage
    url: str | None
    pin: str
    """The line of a requirements file that installs exactly this."""

    @property
    def is_immutable(self) -> bool:
        return bool(self.package.sha256 or re.search(r"@[0-9a-f]{40}\b", self.pin))


def _pin(entry: dict[str, Any], package: LockedPackage) -> str:
    hashed = f" --hash=sha256:{package.sha256}" if package.sha256 else ""
    source = entry.get("vcs") or entry.get("archive") or entry.get("directory")
    if source is None:
        return f"{package.name}=={package.version}{hashed}"
    place = source.get("url") or f"file://{quote(source['path'])}"
    if "vcs" in entry:
        place = f"{source['type']}+{place}@{source['commit-id']}"
    inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    return f"{package.name} @ {place}{inner}{hashed}"


def _locked(entry: dict[str, Any], python: str) -> Locked:
    def filename(file: dict[str, Any]) -> str:
        return str(
            file.get("name") or unquote(urlsplit(file.get("url") or file["path"]).path).rpartition("/")[2]
        )

    wheels = {filename(file): file for file in entry.get("wheels", [])}
    file = wheels.get(best_fit(wheels, python) or "") or entry.get("archive") or entry.get("sdist")
    package = LockedPackage(
        name=entry["name"],
        version=entry.get("version") or entry.get("vcs", {}).get("commit-id", "unknown"),
        filename=filename(file) if file else None,
        sha256=file.get("hashes", {}).get("sha256") if file else None,
    )
    return Locked(package, (file.get("url") or file.get("path")) if file else None, _pin(entry, package))


class Installer:
    """uv, set up for one `environment` section."""

    def __init__(
        self,
        environment: Environment,
        config: ConfigFile,
        cache: Path,
        folder: Path,
        redact: Callable[[str], str],
        *,
        offline: bool,
        sandbox: Sandbox | None = None,
        refresh: bool = False,
        first_index: str | None = None,
    ) -> None:
        self.config = config
        self._local_only = False
        self.folder = folder
        self._environment, self._redact, self.offline = environment, redact, offline
        self.sandbox, self.root, self._refresh = sandbox or Sandbox(), cache, refresh and not offline
        self._cache = image_cache(cache, self.sandbox.image) if self.sandbox.image else cache
        # Index URLs travel in variables: a command line is open to every user of the host.
        self.variables = installer_variables(self._cache, contained=bool(self.sandbox.image))
        for name, separator, places in (
            ("UV_INDEX", " ", [*filter(None, [first_index]), *environment.indexes]),
            ("UV_FIND_LINKS", ",", environment.find_links),
        ):
            urls = [place if "://" in place else config.locate(place).as_uri() for place in places]
            if urls := [url for url in (*urls, self.variables.get(name)) if url]:
                self.variables[name] = separator.join(urls)
        if offline:
            self.variables["UV_OFFLINE"] = "1"
        if backend := environment.torch_backend or os.environ.get("TRAIN_ACCEPTANCE_TORCH_BACKEND"):
            self.variables["UV_TORCH_BACKEND"] = backend
        folder.mkdir(parents=True, exist_ok=True)
        if self.sandbox.image:
            use_entry(self._cache, folder)
        self._writes = {folder}
        self._uv_binary = Path(find_uv_bin())
        named = " ".join(self.variables.get(name, "") for name in _NAME_FILES)
        self._reads = {self._uv_binary, *_local_paths(named.replace(",", " "))}

    @property
    def python(self) -> str:
        return ".".join(self.base.python.split(".")[:2]) if self.base else python_of(self._environment)

    @cached_property
    def _inherited(self) -> str:
        """A bare name is looked up on PATH. In a container, it is the image's."""
        given = self._environment.inherit or ""
        if self.sandbox.image:
            return given
        return str(self.config.locate(given)) if "/" in given else shutil.which(given) or given

    @cached_property
    def base(self) -> Base | None:
        if not self._environment.inherit:
            return None
        script, facts = shutil.copy(SCRIPTS / "describe.py", self.folder), self.folder / "base.json"
        try:
            said = " ".join(self._execute(self._inherited, "-I", "-B", script, facts, network=False).tail(2))
        except RunnerError as error:
            said = error.problem
        if not facts.is_file():
            raise RunnerError(
                f"The Python to inherit, {self._inherited}, does not run here: {said}",
                "Name an interpreter of 3.10 or later under 'inherit', such as ENV/bin/python.",
            )
        base, wanted = Base.model_validate_json(read_regular(facts)), self._environment.python
        if wanted and not f"{base.python}.".startswith(f"{wanted}."):
            raise RunnerError(
                f"The Python to inherit is {base.python}, and the config asks for {wanted}.",
                "Remove 'python'.",
            )
        return base

    def _execute(self, *words: str | Path, network: bool, seconds: float | None = None) -> Outcome:
        own = [self._cache, self._cache / "python"] if self.sandbox.image else []
        for folder in own:
            folder.mkdir(parents=True, exist_ok=True)
        access = Access([*readable(self._reads), *writable(*self._writes, *own)], network=network)
        return run_to_end(self.sandbox.invocation(words, self.variables, self.folder, access), seconds)

    def _run(self, *words: str | Path, seconds: float | None = None) -> Outcome:
        return self._execute(self._uv_binary, *words, network=not self.offline, seconds=seconds)

    def _summary(self, outcome: Outcome) -> str:
        # A build's own last words come before uv's error.
        build_log, _, error = f"\n{self._redact(outcome.output)}".partition("\nerror:")
        text = " ".join(" ".join([error, *last_lines(build_log, 3)]).split())
        return text if len(text) < 1500 else f"{text[:700]} [...] {text[-700:]}"

    def _uv(self, *words: str | Path, seconds: float | None = None) -> None:
        outcome = self._run(*words, seconds=seconds)
        if not outcome.exit_code:
            return
        if outcome.timed_out:
            raise RunnerError(f"its build took more than the {seconds:g} s of publish.sdist-timeout")
        if ran_out_of_disk(outcome.output, self.folder):
            raise RunnerError(
                "The disk filled up during the install.", "Free space, or move TRAIN_ACCEPTANCE_CACHE."
            )
        # An index that refuses us also ends in "no solution". A failure of no known kind blames no wheel.
        text = " ".join(outcome.output.split())
        if _OUT_OF_REACH.search(text) or not _PACKAGES_AT_FAULT.search(text):
            raise RunnerError(
                f"Packages could not be fetched: {self._summary(outcome)}",
                "Check that each index is reachable and accepts the credentials, then run again.",
            )
        if _NOT_BUILT.search(text):
            raise BuildError(self._summary(outcome))
        if "No solution found" in text:
            raise NoSolutionError(self._summary(outcome))
        raise InstallError(self._summary(outcome))

    def _interpreters(self) -> list[str]:
        if self.base or self.sandbox.image:
            return [self._inherited if self.base else self.python]
        own = ".".join(map(str, sys.version_info[:3]))
        # A pyenv shim fails unless its version is active, and uv gives up on meeting one.
        versions = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
        pyenv = [
            path
            for pattern in (self.python, f"{self.python}.*")
            for path in versions.glob(f"{pattern}/bin/python")
        ]
        return [
            *([sys.executable] if f"{own}.".startswith(f"{self.python}.") else []),
            *map(str, pyenv),
            self.python,
        ]

    def create(self, prefix: Path) -> Path:
        """Makes an empty environment, and returns its interpreter."""
        prefix.mkdir(exist_ok=True)
        self._writes.add(prefix)
        for interpreter in self._interpreters():
            outcome = self._run(
                "venv", "--quiet", "--no-project", "--allow-existing", "--python", interpreter, prefix
            )
            if not outcome.exit_code:
                return prefix / "bin" / "python"
        raise RunnerError(
            f"No environment with Python {self.python} could be made: {self._summary(outcome)}",
            "Install that Python, in the image if there is one, or change 'python'.",
        )

    @cached_property
    def interpreter(self) -> Path:
        """That of an empty environment, to resolve and to build with."""
        return self.create(self.folder / "python")

    @property
    def interpreter_facts(self) -> list[str]:
        """All that an environment inherits from what made it."""
        lines = read_regular(self.interpreter.parents[1] / "pyvenv.cfg").decode(errors="replace").splitlines()
        return [str(self.sandbox.image), *(line for line in lines if not line.startswith("prompt"))]

    def _list(self, name: str, lines: Sequence[str]) -> Path:
        write_atomically(self.folder / name, "".join(f"{line}\n" for line in lines))
        self._reads.update(_local_paths(" ".join(lines)))
        return self.folder / name

    def resolve(
        self,
        requirements: Sequence[str],
        excluded: Sequence[str] = (),
        *,
        constraints: Sequence[str] = (),
        deps: bool = True,
        preferred: Mapping[str, str] | None = None,
        wheels_only: bool = False,
    ) -> list[Locked]:
        if deps and self.base:
            return self._resolve_on(self.base, requirements, excluded, constraints, preferred or {})
        options = ["--no-deps"] * (not deps) + ["--no-build"] * wheels_only
        lock = as_preferences(preferred) if preferred else None
        return self._compile(requirements, excluded, constraints, *options, preferred=lock)

    def _resolve_on(
        self,
        base: Base,
        requirements: Sequence[str],
        excluded: Sequence[str],
        constraints: Sequence[str],
        preferred: Mapping[str, str],
    ) -> list[Locked]:
        """The base's versions wherever they will do, and no index unless something is lacking."""
        stubs = self.folder / "inherited"
        links = ",".join(filter(None, [stubs.as_uri(), self.variables.get("UV_FIND_LINKS")]))
        # The stubs have no dependencies, so a package that is to change must be asked for by name.
        to_change = base.unlike(constraints, preferred)
        compile_ = partial(
            self._compile,
            [*requirements, *to_change],
            excluded,
            constraints,
            "--find-links",
            links,
            preferred=as_preferences(base.write_stubs(stubs) | dict(preferred)),
        )
        try:
            self._local_only = not (preferred and to_change)
            locked = compile_("--no-index") if self._local_only else compile_()
        except (InstallError, RunnerError) as lack:
            try:
                locked, self._local_only = compile_(), False
            except RunnerError as error:
                raise RunnerError(
                    f"The inherited packages do not suffice ({lack}), and no index is in reach. "
                    f"{error.problem}",
                    "Put wheels of what is lacking in a folder under 'find-links'.",
                ) from None
        versions = {
            name: package.normal_version or package.version for name, package in base.installed.items()
        }
        own = [e for e in locked if " @ " in e.pin or versions.get(e.package.name) != e.package.version]
        gone = {*map(canonicalize_name, excluded), *(entry.package.name for entry in own)}
        # All of them, needed or not: a library that finds flash-attn installed will use it.
        inherited = (
            Locked(LockedPackage(name=name, version=version, inherited=True), None, f"{name}=={version}")
            for name, version in versions.items()
            if name not in gone
        )
        return sorted([*own, *inherited], key=lambda entry: entry.package.name)

    def _compile(
        self,
        requirements: Sequence[str],
        excluded: Sequence[str],
        constraints: Sequence[str],
        *options: str,
        preferred: str | None = None,
    ) -> list[Locked]:
        lock = self.folder / "pylock.toml"
        lock.unlink(missing_ok=True)
        if preferred:
            write_atomically(lock, preferred)
        self._uv(
            *("pip", "compile", "--quiet", "--python", self.interpreter, "--output-file", lock),
            *(("--excludes", self._list("excluded.txt", excluded)) if excluded else ()),
            *(("--constraints", self._list("constraints.txt", constraints)) if constraints else ()),
            *options,
            *(("--refresh",) if self._refresh else ()),
            self._list("requirements.txt", requirements),
        )
        entries = tomli.loads(read_regular(lock).decode()).get("packages", [])
        return sorted(
            (_locked(entry, self.python) for entry in entries), key=lambda entry: entry.package.name
        )

    def _install(self, python: Path, locked: Sequence[Locked], *options: str) -> None:
        if not locked:
            return
        # By name, not from the lock file: uv takes the lock's URLs for direct ones, which it downloads
        # and stores anew on every run if the index sends no cache headers.
        pins = self._list("pins.txt", [entry.pin for entry in locked])
        self._writes.add(python.parents[1])
        if self._local_only:
            options = ("--no-index", *options)
        self._uv("pip", "install", "--quiet", "--no-deps", "--python", python, *options, "-r", pins)

    def install(self, python: Path, locked: Sequence[Locked]) -> None:
        """Installs resolved dependencies. It retries, since an index's mirrors disagree after an upload."""
        for pause in _RELISTING_PAUSES:
            time.sleep(pause)
            refresh = ["--refresh"] if pause and not self.offline else []
            try:
                # Not uv's usual hard links: a job that writes to its environment must not reach the cache.
                return self._install(python, locked, "--link-mode", "copy", *refresh)
            except NoSolutionError as error:
                problem = f"The index listed a dependency's version, and then no longer did: {error}"
        raise RunnerError(problem, "Its mirrors may be catching up with a new release. Run again.")

    def install_candidates(self, python: Path, locked: Sequence[Locked]) -> None:
        """Installs with a cache of its own, since uv would keep an unpacked copy of each for ever."""
        self._install(python, locked, "--cache-dir", tempfile.mkdtemp(dir=self.folder))

    def compile(self, prefix: Path, sources: Sequence[str]) -> None:
        """-I -S: nothing that is installed there runs meanwhile."""
        self._writes.add(prefix)
        listing = self._list("sources.txt", [str(prefix / source) for source in sources])
        self._execute(prefix / "bin/python", "-I", "-S", "-B", "-c", _COMPILE, listing, network=False)

    def build_wheel(self, sdist: Path, seconds: float | None = None) -> Path:
        folder = self.folder / "built" / sdist.name
        self._reads.add(sdist)
        self._uv(
            "build", "--wheel", "--python", self.interpreter, "--out-dir", folder, sdist, seconds=seconds
        )
        wheel = next(folder.glob("*.whl"))
        if wheel.resolve() != wheel:
            raise InstallError("the build left a link in place of the wheel")
        return wheel
