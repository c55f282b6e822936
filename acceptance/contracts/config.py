"""acceptance.yml."""

import difflib
import fnmatch
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    model_validator,
)

from acceptance.contracts import catalog
from acceptance.contracts.base import FormatVersion
from acceptance.contracts.catalog import Depth

Recipe = Literal["trainer", "llamafactory", "script"]
Objective = Literal["token-mean", "rank-mean", "batch-mean", "custom"]
Offer = Literal["model", "data", "peft", "shuffle", "resume"]
Sharding = Literal["replicated", "fsdp2"]
DEFAULT_OFFERS: tuple[Offer, ...] = ("model", "data", "peft")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return f"unknown {kind} {name!r}. {hint}"


def seconds_of(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?)\s*(h|min|m|s|$)\s*"
    if not re.fullmatch(f"(?:{part})+", value.strip()):
        raise ValueError(f"{value!r} is not a duration. Write it like 90s, 20m or 1h30m.")
    units = {"h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(part, value))


def _requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement. Write it like torch==2.9.1.") from None
    return text


def _python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9]\d(\.\d+)?", text):
        raise ValueError(f"{text!r} is not a supported Python. Write 3.10 or later, like 3.11 or 3.12.4.")
    return text


def _case_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", text):
        raise ValueError("a case's name becomes a folder: use up to 100 letters, digits, '.', '_' or '-'.")
    return text


def _image(text: str) -> str:
    if not re.fullmatch(r"(\w[\w.:/-]*@sha256:|sha256:)?[0-9a-f]{64}", text):
        raise ValueError(
            f"{text!r} is not pinned, so it could change. Write name@sha256:DIGEST, or the image's full id."
        )
    return text


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


Duration = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(seconds_of, json_schema_input_type=str | float)
]
Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, pattern=r"^[^\x00\n]*$")]
_ONE_OR_MANY = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Names = Annotated[list[Name], _ONE_OR_MANY]
Requirements = Annotated[list[Annotated[Name, AfterValidator(_requirement)]], _ONE_OR_MANY]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Command = Annotated[list[Text], Field(min_length=1), BeforeValidator(_words, str | list[str])]
Words = Annotated[list[Text], BeforeValidator(_words, str | list[str])]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Section(BaseModel):
    """A mapping in the config: hyphenated keys, closed to unknown ones."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=lambda name: name.replace("_", "-"), serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in keys:
                    raise ValueError(unknown_name("key", str(key), keys))
        return data


class Container(Section):
    """The image in which the install, the imports and the jobs run."""

    image: Annotated[str, AfterValidator(_image)]
    shm_size: Annotated[ByteSize, Field(ge=2**20)] = ByteSize(16 * 2**30)


class Environment(Section):
    """What is installed beside the candidates, and what jobs may see."""

    python: Annotated[str, AfterValidator(_python)] | None = None
    install: Requirements | None = None
    requirements: Requirements = []
    replaces: dict[Name, Annotated[Name, AfterValidator(_requirement)]] = {}
    imports: Names = []
    indexes: Names = []
    find_links: Names = []
    torch_backend: Name | None = None
    env: dict[Variable, Text] = {}
    pass_env: Names = []
    mounts: Names = []
    as_user: bool = False
    container: Container | None = None

    @model_validator(mode="after")
    def _supported(self) -> "Environment":
        if self.install == []:
            raise ValueError("'install' is empty. Name a candidate, or remove the key to install all.")
        if any(
            entry.specifier or entry.marker or entry.url for entry in map(Requirement, self.install or ())
        ):
            raise ValueError(
                "'install' takes names and extras, like name[extra]. Put pins in 'requirements'."
            )
        return self


class Overfit(Section):
    """The extra launch behind loss.overfit."""

    steps: int = Field(30, ge=2)
    drop: float = Field(0.5, gt=0, lt=1)
    learning_rate: float | None = Field(None, gt=0)
    freeze: Names = []
    clipping: bool = True


class Holdout(Section):
    """The rows behind loss.holdout."""

    data: Name | None = None
    max_loss: float | None = Field(None, gt=0)


class Policy(Section):
    """How strictly facts are judged. It plays no part in training."""

    require: Names = []
    tolerances: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    waive: dict[str, Reason] = {}

    @model_validator(mode="after")
    def _known_checks(self) -> "Policy":
        every = [*catalog.CASE_CHECKS, *catalog.RUN_CHECKS]
        for name in (*self.require, *self.tolerances, *self.waive):
            if name not in every:
                raise ValueError(unknown_name("check", name, every))
        for name in self.tolerances:
            if name not in catalog.ADJUSTABLE:
                raise ValueError(f"{name} has no tolerance. These do: {', '.join(catalog.ADJUSTABLE)}.")
        for name in self.require:
            if name in catalog.RUN_CHECKS and name != "env.as-user":
                raise ValueError(f"{name} judges every run as a whole. Remove it from 'require'.")
        for name in self.waive:
            if name not in catalog.WAIVABLE:
                raise ValueError(f"{name} cannot be waived; only standard and full checks can.")
            if name in self.require:
                raise ValueError(f"{name} is both required and waived. Remove one of the two.")
        return self


class Training(Section):
    """The keys of a case that decide what is trained and measured."""

    recipe: Recipe = "trainer"
    model: Name
    ranks: int = Field(1, ge=1, le=64, strict=True)
    device: Literal["cuda", "cpu"] = "cuda"
    depth: Depth = "full"
    args: dict[str, JsonValue] = {}
    lora: dict[str, JsonValue] = {}
    accelerate: Name | dict[str, JsonValue] | None = None
    data: Name = "builtin"
    objective: Objective | None = None
    exercises: Names = []
    unused: Names = []
    sequence_parallel: int = Field(1, ge=1, strict=True)
    script: Command | None = None
    offers: list[Offer] = list(DEFAULT_OFFERS)
    sharding: Sharding | None = None
    overfit: Annotated[Overfit | None, BeforeValidator(_switch, Overfit | bool | None)] = None
    holdout: Annotated[Holdout | None, BeforeValidator(_switch, Holdout | bool | None)] = None
    environment: Environment = Environment()


class Needs(Section):
    """The least that a case needs of the machine."""

    gpu_memory: ByteSize = ByteSize(0)
    host_memory: ByteSize = ByteSize(0)
    disk: ByteSize = ByteSize(0)


class Case(Training, Policy):
    """One model, trained one way."""

    timeout: Duration = 1800
    stall: Duration = 600
    runs_on: Names = []
    needs: Needs = Needs()
    exclusive: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> "Case":
        if self.recipe == "script" and not self.script:
            raise ValueError("the script recipe needs 'script': the file to run, then its arguments.")
        for key in ("script", "offers", "sharding"):
            if self.recipe != "script" and key in self.model_fields_set:
                raise ValueError(f"{key!r} belongs to the script recipe. Add 'recipe: script', or remove it.")
        if self.lora and self.recipe != "trainer":
            raise ValueError("'lora' belongs to the trainer recipe. Put this trainer's settings in 'args'.")
        if self.needs.gpu_memory and self.device == "cpu":
            raise ValueError("'needs' asks for GPU memory, and the device is cpu. Remove one of the two.")
        if self.ranks % self.sequence_parallel:
            raise ValueError("'ranks' must be a multiple of 'sequence-parallel'.")
        for name in self.require:
            depth = catalog.CASE_CHECKS.get(name, "opt-in")
            if depth != "opt-in" and not catalog.within_depth(name, self.depth):
                raise ValueError(f"{name} is required, but it needs 'depth: {depth}'.")
        return self


class Publish(Section):
    """What may be uploaded. The limits' defaults are PyPI's."""

    max_file_size: ByteSize = ByteSize(100 * 2**20)
    max_project_size: ByteSize = ByteSize(10 * 2**30)
    max_release_age_days: float | None = Field(14, gt=0)
    allow_local_versions: bool = False
    allow_linux_tags: bool = False
    allow_direct_urls: bool = False
    untested: Names = []
    generated: Names = ["_version.py", "version.py", "__version__.py", "*_pb2.py", "*_pb2_grpc.py"]

    def allows_untested(self, filename: str) -> bool:
        return any(fnmatch.fnmatchcase(filename, pattern) for pattern in self.untested)

    def is_generated(self, path: str) -> bool:
        names = (path, path.rpartition("/")[2])
        return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in self.generated)


class Config(Section):
    """The cases that a candidate must pass."""

    format: FormatVersion = 1
    environment: Environment = Environment()
    publish: Publish = Publish()
    cases: dict[Annotated[str, AfterValidator(_case_name)], Case]

    @model_validator(mode="before")
    @classmethod
    def _some_cases(cls, data: Any) -> Any:
        if isinstance(data, dict) and "cases" in data and not data["cases"]:
            raise ValueError("'cases' is empty, so nothing would be tested. Add at least one case.")
        return data
