"""acceptance.yml."""

import fnmatch
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Annotated, Any, Literal

from packaging.requirements import Requirement
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    StringConstraints,
    field_validator,
    model_validator,
)

from acceptance.contracts.base import FormatVersion
from acceptance.contracts.catalog import CHANGES_EXERCISED, Depth
from acceptance.contracts.comparing import LAST_RELEASE, Changed, SameAs, is_pin
from acceptance.contracts.fields import (
    Command,
    Duration,
    Function,
    Functions,
    Name,
    Names,
    Reason,
    Requirements,
    Section,
    Text,
    Variable,
    requirement,
    switch,
    unknown_name,
)
from acceptance.contracts.performance import Baseline, Budgets, Perf
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.probe.wire import Sharding as Sharding

_FOLDER = str(Path(__file__).parents[1] / "recipes")
RECIPES = tuple(module.name for module in iter_modules([_FOLDER]) if not module.name.startswith("_"))
if TYPE_CHECKING:
    Recipe = str
else:
    Recipe = Literal[RECIPES]
Objective = Literal[
    "token-mean", "rank-mean", "batch-mean", "custom", "dpo", "orpo", "simpo", "reward", "kto", "grpo", "rloo"
]
Offer = Literal[
    "model", "data", "peft", "shuffle", "resume", "length", "chat", "template", "ranks", "labels", "images"
]
Head = Literal["causal", "seq2seq", "sequence-classification", "token-classification", "other"]
Supervise = Literal["answers", "last-answer", "all"]
_FOR_TRAINING = {
    "args",
    "accelerate",
    "args_from",
    "data",
    "rows",
    "head",
    "objective",
    "reward",
    "reference_loss",
    "supervise",
    "trains",
    "overfit",
    "holdout",
    "perf",
    "baseline",
    "budgets",
    "changed",
}
DEFAULT_OFFERS: tuple[Offer, ...] = ("model", "data", "peft")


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


class Container(Section):
    """The image in which the install, the imports and the jobs run."""

    image: Annotated[str, AfterValidator(_image)]
    shm_size: Annotated[ByteSize, Field(ge=2**20)] = ByteSize(16 * 2**30)


class Environment(Section):
    """What is installed beside the candidates, and what jobs may see."""

    python: Annotated[str, AfterValidator(_python)] | None = None
    inherit: Name | None = None
    install: Requirements | None = None
    requirements: Requirements = []
    replaces: dict[Name, Annotated[Name, AfterValidator(requirement)]] = {}
    imports: Names = []
    indexes: Names = []
    find_links: Names = []
    torch_backend: Name | None = None
    env: dict[Variable, Text] = {}
    pass_env: Names = []
    mounts: Names = []
    as_user: bool = False
    undeclared: Names = []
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


class Serve(Section):
    """The server of the serve recipe, and what it is asked."""

    command: Command
    adapter: Name | None = None
    name: Name = "{model}"
    ready: Annotated[str, StringConstraints(pattern=r"^/[!-~]*$")] = "/v1/models"
    question: Reason = "What is the capital of France?"
    expect: Annotated[Names, Field(min_length=1)] = ["Paris"]
    max_tokens: int = Field(256, ge=1, strict=True)
    request: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _complete(self) -> "Serve":
        words = " ".join(self.command)
        if "{port}" not in words:
            raise ValueError("'command' must hold {port}, where the free port goes.")
        if ("{adapter}" in words) != bool(self.adapter):
            raise ValueError("'adapter' and {adapter} in 'command' go together. Give both, or neither.")
        if "question" in self.model_fields_set and "expect" not in self.model_fields_set:
            raise ValueError("a question of your own needs 'expect': the words that its answer must hold.")
        return self


class Policy(Section):
    """How strictly facts are judged. It plays no part in training."""

    require: Names = []
    tolerances: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    waive: dict[str, Reason] = {}
    budgets: Budgets = Budgets()
    same_as: SameAs | None = None
    changed: Changed | None = None

    @property
    def twins(self) -> list[str]:
        """The cases that it must train as."""
        return [word for word in self.same_as or () if word != LAST_RELEASE and not is_pin(word)]

    @property
    def pins(self) -> list[str]:
        """The releases that it must train as, where they are not the last ones."""
        return [word for word in self.same_as or () if is_pin(word)]

    @property
    def names_a_release(self) -> bool:
        return len(self.twins) < len(self.same_as or ()) or "same.release" in self.require

    @property
    def modules_to_exercise(self) -> list[str]:
        """Those whose changed functions must run in some case. An empty name stands for all."""
        entries = (entry.partition(":") for entry in self.require)
        return [module for check, _, module in entries if check == CHANGES_EXERCISED]

    @property
    def forbids_releases(self) -> bool:
        return self.same_as == []


class Training(Section):
    """The keys of a case that decide what is trained and measured."""

    recipe: Recipe = "trainer"
    model: Name
    ranks: int = Field(1, ge=1, le=64, strict=True)
    nodes: int = Field(1, ge=1, le=64, strict=True)
    device: Literal["cuda", "cpu"] = "cuda"
    depth: Depth = "full"
    args: dict[str, JsonValue] = {}
    lora: dict[str, JsonValue] = {}
    accelerate: Name | dict[str, JsonValue] | None = None
    data: Name = "builtin"
    rows: int | None = Field(None, ge=1, le=100_000, strict=True)
    head: Head | None = None
    objective: Objective | None = None
    reward: Functions = []
    reference_loss: Function | None = None
    supervise: Supervise | None = None
    trains: Literal["adapter", "all"] | Annotated[list[Name], Field(min_length=1)] | None = None
    rates: dict[Name, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    exercises: Names = []
    unused: Names = []
    sequence_parallel: int = Field(1, ge=1, strict=True)
    script: Command | None = None
    offers: list[Offer] = list(DEFAULT_OFFERS)
    sharding: Sharding | None = None
    overfit: Annotated[Overfit | None, BeforeValidator(switch, Overfit | bool | None)] = None
    holdout: Annotated[Holdout | None, BeforeValidator(switch, Holdout | bool | None)] = None
    perf: Annotated[Perf | None, BeforeValidator(switch, Perf | bool | None)] = None
    baseline: Annotated[Baseline | None, BeforeValidator(switch, Baseline | bool | None)] = None
    serve: Serve | None = None
    environment: Environment = Environment()

    @property
    def trains_on_rollouts(self) -> bool:
        return self.objective in ON_ROLLOUTS


class Needs(Section):
    """The least that a case needs of the machine."""

    gpu_memory: ByteSize = ByteSize(0)
    host_memory: ByteSize = ByteSize(0)
    disk: ByteSize = ByteSize(0)


class RunnerGroup(Section):
    """GitHub's `runs-on`, as a mapping."""

    group: Name | None = None
    labels: Names = []


class Case(Training, Policy):
    """One model, trained one way."""

    args_from: Name | None = None
    timeout: Duration = 1800
    stall: Duration = 600
    runs_on: RunnerGroup | Names = []
    needs: Needs = Needs()
    exclusive: bool = False

    @field_validator("trains", mode="before")
    @classmethod
    def _known_word(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ("adapter", "all"):
            raise ValueError(f"write adapter, all, or a list of the tensors' patterns, like [{value}].")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> "Case":
        if self.needs.gpu_memory and self.device == "cpu":
            raise ValueError("'needs' asks for GPU memory, and the device is cpu. Remove one of the two.")
        if self.ranks % self.nodes:
            raise ValueError("'ranks' counts the ranks of all nodes, so it must be a multiple of 'nodes'.")
        if self.nodes > 1 and (self.serve or self.environment.container):
            what = "a server" if self.serve else "a case in a container"
            raise ValueError(f"{what} runs on one machine. Remove 'nodes'.")
        if self.ranks % self.sequence_parallel:
            raise ValueError("'ranks' must be a multiple of 'sequence-parallel'.")
        for key in sorted(self.model_fields_set & _FOR_TRAINING) if self.serve else ():
            raise ValueError(f"{key!r} is for training, and this case serves. Remove it.")
        if self.serve and self.same_as:
            raise ValueError("'same-as' compares training, and this case serves. Remove it.")
        return self

    @model_validator(mode="after")
    def _measurable(self) -> "Case":
        if self.device == "cpu" and self.budgets.limit_gpu_memory:
            raise ValueError("'budgets' limits GPU memory, and the device is cpu. Use max-host-memory.")
        lengths = (self.perf or Perf()).lengths
        if unknown := sorted(self.budgets.at.keys() - set(lengths)):
            raise ValueError(f"'budgets' names the length {unknown[0]}, and perf.lengths has {lengths}.")
        asked = self.budgets.at or (self.perf and "lengths" in self.perf.model_fields_set)
        if asked and self.script and not {"data", "length"} <= set(self.offers):
            raise ValueError("to sweep lengths, a script needs 'data' and 'length' under 'offers'.")
        return self


class Publish(Section):
    """What may be uploaded. The limits' defaults are PyPI's."""

    max_file_size: ByteSize = ByteSize(100 * 2**20)
    max_project_size: ByteSize = ByteSize(10 * 2**30)
    max_release_age_days: float | None = Field(14, gt=0)
    allow_local_versions: bool = False
    allow_linux_tags: bool = False
    allow_direct_urls: bool = False
    allow_any_metadata: bool = False
    allow_any_tag: bool = False
    untested: Names = []
    sdist_timeout: Duration = 600
    metapackages: Names = []
    generated: Names = []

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

    @model_validator(mode="after")
    def _twins_exist(self) -> "Config":
        trainers = [name for name, case in self.cases.items() if not case.serve]
        for name, case in self.cases.items():
            for twin in (twin for twin in case.twins if twin not in trainers):
                known = [*trainers, LAST_RELEASE, "none"]
                raise ValueError(f"cases.{name}.same-as: {unknown_name('training case', twin, known)}")
        try:
            TopologicalSorter({name: case.twins for name, case in self.cases.items()}).prepare()
        except CycleError as error:
            circle = error.args[1]
            raise ValueError(
                f"cases.{circle[0]}.same-as: it leads back to itself ({', '.join(circle)}). Remove one entry."
            ) from None
        return self

    @model_validator(mode="after")
    def _adapters_exist(self) -> "Config":
        for name, case in self.cases.items():
            if not (case.serve and case.serve.adapter):
                continue
            trainers = {key: other for key, other in self.cases.items() if not other.serve}
            if (trainer := trainers.get(case.serve.adapter)) is None:
                raise ValueError(
                    f"cases.{name}.serve.adapter: "
                    f"{unknown_name('training case', case.serve.adapter, trainers)}"
                )
            if trainer.model != case.model:
                raise ValueError(
                    f"cases.{name}: its adapter is trained for {trainer.model}. Serve that model."
                )
        return self
