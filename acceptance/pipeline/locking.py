"""Makes the lock that the legs of a matrix share, and reads it back."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from pydantic import ValidationError

from acceptance.cache import cache_folder
from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Case, Environment
from acceptance.contracts.lock import SharedLock
from acceptance.environment.candidates import choose_wheels, extras_of, find_files, python_of
from acceptance.environment.from_index import parse_pins
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.resolver import Resolver
from acceptance.errors import UsageError
from acceptance.pipeline.request import Request
from acceptance.pipeline.sealing import Sealer
from acceptance.pipeline.workspace import workspace
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import ConfigFile
from acceptance.redaction import without_credentials


def _key(environment: Environment) -> str:
    return digest_of(without_credentials(environment.model_dump(mode="json", exclude_defaults=True)))[:16]


def parse_lock(text: str) -> SharedLock:
    try:
        return SharedLock.model_validate_json(text)
    except ValidationError:
        raise UsageError(
            "The lock is not one that 'plan' wrote.", "Make it again with plan --lock."
        ) from None


def shared_pins(lock: SharedLock | None, case: str, environment: Environment) -> list[str]:
    if lock and _key(environment) not in lock.environments:
        raise UsageError(f"The lock was made for another environment than case {case} has.", "Make it again.")
    return lock.environments[_key(environment)] if lock else []


def other_python(lock: SharedLock | None, environment: Environment) -> str | None:
    """The Python that the lock was resolved for, if this machine would take another."""
    return lock.python if lock and not environment.python and lock.python != python_of(environment) else None


def lock_of(cases: Iterable[Case], versions: Mapping[str, str]) -> SharedLock:
    pins = [f"{name}=={version}" for name, version in versions.items()]
    return SharedLock(format=1, environments={_key(case.environment): pins for case in cases})


@contextmanager
def resolvers(
    config: ConfigFile, wheels: Iterable[str], redact: Callable[[str], str], request: Request | None = None
) -> Iterator[Callable[[str, list[Case]], Resolver]]:
    """For cases that share an environment, by the first one's name. They work outside any container."""
    pins, serial = parse_pins(request.pins if request else ()), itertools.count()
    with workspace(secrets.token_hex(8)) as scratch:

        def installer(environment: Environment, index: str | None = None) -> Installer:
            folder, offline = scratch / str(next(serial)), bool(request and request.offline)
            return Installer(
                environment, config, cache_folder(), folder, redact, offline=offline, first_index=index
            )

        sealer = Sealer(
            scratch / "sealed", partial(installer, index=request.index_url if request and pins else None)
        )
        for path in find_files(wheels):
            sealer.add(path)

        def resolver(name: str, cases: list[Case]) -> Resolver:
            environment = cases[0].environment
            if environment.inherit:  # It decides which wheels fit.
                environment = environment.model_copy(update={"python": installer(environment).python})
            sealer.add_pins(pins, [environment])
            sealer.build_sdists([environment], lambda _stage: None)
            for file in (entry.candidate for entry in sealer.sealed if entry.candidate.problems):
                raise UsageError(f"{file.filename} is broken: {file.problems[0]}.", "Build it again.")
            chosen, recipes = choose_wheels(name, environment, sealer.sealed), [case.recipe for case in cases]
            images = any(
                plan_case(name, case, config).needs_pillow
                for name, case in config.config.cases.items()
                if case in cases
            )
            extras = extras_of(environment, pins)
            return Resolver(environment, installer(environment), chosen, extras, recipes, images=images)

        yield resolver


def make_lock(
    config: ConfigFile, cases: Mapping[str, Case], wheels: Iterable[str], redact: Callable[[str], str]
) -> SharedLock:
    """Resolves on this machine, and installs nothing."""
    environments = {_key(case.environment): (name, case.environment) for name, case in cases.items()}
    lock = SharedLock(
        format=1, environments={key: [] for key in environments}, python=python_of(Environment())
    )
    with resolvers(config, wheels, redact) as resolver:
        for key, (name, environment) in environments.items():
            # Without pins, a leg resolves for itself, and rejects with evidence what does not resolve.
            if environment.torch_backend == "auto" or environment.inherit:
                continue
            own = [case for case in cases.values() if _key(case.environment) == key]
            # A UsageError if its wheels are broken, or for another platform.
            with suppress(InstallError, UsageError):
                lock.environments[key] = resolver(name, own).versions()
    return lock
