"""Makes the lock that the legs of a matrix share, and reads it back."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from pydantic import ValidationError

from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Case, Environment
from acceptance.contracts.lock import SharedLock
from acceptance.contracts.run import EnvironmentRecord
from acceptance.environment.candidates import choose_wheels, find_files, python_of, wanted_extras
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.preparation import Preparation
from acceptance.errors import UsageError
from acceptance.pipeline.sealing import Sealer
from acceptance.pipeline.workspace import cache_folder, workspace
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


def make_lock(
    config: ConfigFile, cases: Mapping[str, Case], wheels: Iterable[str], redact: Callable[[str], str]
) -> SharedLock:
    """Resolves on this machine, outside any container, and installs nothing."""
    environments = {_key(case.environment): (name, case.environment) for name, case in cases.items()}
    lock, serial = SharedLock(format=1, environments={key: [] for key in environments}), itertools.count()
    with workspace(secrets.token_hex(8)) as scratch:

        def installer(environment: Environment) -> Installer:
            return Installer(
                environment, config, cache_folder(), scratch / str(next(serial)), redact, offline=False
            )

        sealer = Sealer(scratch / "sealed", installer)
        for path in find_files(wheels):
            sealer.add(path)
        sealer.build_sdists([environment for _, environment in environments.values()], lambda _stage: None)
        for key, (name, environment) in environments.items():
            # Without pins, a leg resolves for itself, and rejects with evidence what does not resolve.
            if (
                any(entry.candidate.problems for entry in sealer.sealed)
                or environment.torch_backend == "auto"
                or environment.inherit
            ):
                continue
            record = EnvironmentRecord(python=python_of(environment), wheels=[])
            recipes = [case.recipe for case in cases.values() if _key(case.environment) == key]
            extras = wanted_extras(environment) or {}
            with suppress(InstallError, UsageError):  # The latter if its wheels are for another platform.
                chosen = choose_wheels(name, environment, sealer.sealed)
                lock.environments[key] = Preparation(
                    environment, installer(environment), chosen, extras, record, redact, recipes
                ).pins()
    return lock
