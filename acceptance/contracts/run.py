"""run.json: the plan, the candidates, and what installing and importing them showed."""

from typing import Literal

from pydantic import AwareDatetime

from acceptance.contracts.base import EvidenceFormat, Record, digest_of
from acceptance.contracts.config import Publish
from acceptance.contracts.plan import CasePlan, FileAudit

Activity = Literal["seal", "model", "install", "wait", "import"]
_LOCK_FIELDS = {"name", "version", "filename", "sha256"}


class Contents(Record):
    """Digests of an archive's members, which are the same for another build of the same sources."""

    sources: str
    """Of all members, with those that a build writes by their names alone."""
    compiled: str
    """Of those that a build writes."""


class Candidate(Record):
    """A sealed wheel or sdist."""

    filename: str
    sha256: str
    size: int
    kind: Literal["wheel", "sdist"]
    name: str
    version: str
    requires: list[str] = []
    requires_python: str | None = None
    extras: list[str] = []
    modules: list[str] = []
    """The top-level modules that it installs."""
    python_bytes: int = 0
    native_files: int = 0
    built_from: str | None = None
    """For a wheel that the run built: the sdist's file name."""
    contents: Contents | None = None
    was_built: bool = False
    """For an sdist beside wheels: whether `differences` are those of the wheel that it builds."""
    build_error: str | None = None
    """Why it could not be built."""
    differences: dict[str, list[str]] = {}
    """For an sdist: by each wheel of its project, the files in which the two differ."""
    problems: list[str] = []
    """Where the archive, its name, METADATA and RECORD disagree."""
    refusals: list[str] = []
    """What PyPI would refuse in its metadata."""


class LockedPackage(Record):
    name: str
    version: str
    filename: str | None = None
    sha256: str | None = None
    inherited: bool = False
    """Whether it is one of the packages of the Python that the environment is built on."""


class ImportResult(Record):
    module: str
    error: str | None = None
    origin: str | None = None
    log_tail: list[str] = []


class Installation(Record):
    error: str | None = None
    """Why the set does not resolve or install."""
    lock: list[LockedPackage] = []
    imports: list[ImportResult] | None = None


class EnvironmentRecord(Record):
    python: str
    wheels: list[str]
    """File names of the candidates installed here."""
    prefix: str | None = None
    image: str | None = None
    """The id of the container image."""
    installation: Installation | None = None
    before: FileAudit | None = None
    after: FileAudit | None = None
    as_user: Installation | None = None
    trouble: str | None = None


class Changes(Record):
    """How a candidate wheel differs from the last release."""

    since: str | None = None
    """That release's version."""
    functions: list[str] = []
    """Those that are new or behave otherwise, each as module:Class.name."""
    unread: list[str] = []
    """The files that differ, and that could not be parsed."""
    no_release: str | None = None
    trouble: str | None = None
    """Why the release could not be fetched."""


class Origin(Record):
    """The GitHub job that made the evidence."""

    repository: str
    commit: str
    url: str | None = None


class Span(Record):
    """A stretch of the run, outside its launches."""

    subject: str
    activity: Activity
    started: AwareDatetime
    seconds: float


class RunRecord(Record):
    format: EvidenceFormat
    field_count: int | None = None
    """From format 4 on: how many fields the file has, at any depth."""
    run_id: str
    tool_version: str
    probe_sha256: str
    started: AwareDatetime
    origin: Origin | None = None
    source: Literal["files", "index", "baseline", "edited"]
    partial: bool
    """Whether --case left some of the config's cases out."""
    publish: Publish
    candidates: list[Candidate] = []
    environments: dict[str, EnvironmentRecord] = {}
    cases: list[CasePlan] = []
    changes: dict[str, Changes] = {}
    """By each wheel's file name."""
    timeline: list[Span] = []
    gate_will_refuse: list[str] = []
    """What the gate will refuse however well the training goes."""
    notes: list[str] = []
    """What is worth knowing, and decides nothing."""
    trouble: str | None = None
    """Why the run as a whole ended early."""

    def wheels_of(self, environment: str) -> list[Candidate]:
        record = self.environments.get(environment)
        return [wheel for wheel in self.candidates if record and wheel.filename in record.wheels]

    def pins_of(self, case: str) -> list[str]:
        """The released versions that were installed for a case, beside the candidates."""
        records = (self.environments.get(plan.environment) for plan in self.cases if plan.name == case)
        lock = next((one.installation.lock for one in records if one and one.installation), [])
        own = {file.name for file in self.candidates}
        released = (one for one in lock if one.name not in own and (one.filename or one.inherited))
        return [f"{package.name}=={package.version}" for package in released]

    def identity_of(self, plan: CasePlan) -> str:
        """The training identity: a hash of all that decides what a case trains."""
        environment = self.environments.get(plan.environment)
        installation = environment.installation if environment else None
        return digest_of(
            {
                # Which checks the evidence can be held to follows from its format.
                **({"format": self.format} if self.format > 1 else {}),
                "wheels": sorted(wheel.sha256 for wheel in self.wheels_of(plan.environment)),
                "python": environment.python if environment else None,
                "lock": [package.model_dump(include=_LOCK_FIELDS) for package in installation.lock]
                if installation
                else None,
                # Defaults are left out, so that a key added by a later release keeps old identities.
                "case": plan.model_dump(
                    mode="json", include={"settings", "args", "lora", "data", "model"}, exclude_defaults=True
                ),
                "probe": self.probe_sha256,
            }
        )
