"""Finds what has changed since the last release, while the environment is being installed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from acceptance.contracts.config import Environment
from acceptance.contracts.run import Changes, RunRecord
from acceptance.environment.archives import Sealed
from acceptance.environment.changes import Function, changed_functions
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError, UsageError
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.releases import NoReleaseError, Releases
from acceptance.scheduling.signals import shielded


def _is_wanted(record: RunRecord) -> bool:
    policies = [plan.policy for plan in record.cases]
    is_required = any(policy.modules_to_exercise for policy in policies)
    return record.source == "files" and (is_required or not all(one.forbids_releases for one in policies))


def _find(wheel: Sealed, environment: Environment, releases: Releases, journal: Journal) -> list[Function]:
    is_stated = any(plan.policy.names_a_release for plan in journal.record.cases)
    changes = Changes()
    functions: list[Function] = []
    try:
        version, release = releases.last_wheel(wheel, environment, is_stated=is_stated)
        functions, unread = changed_functions(wheel.path, release)
        names = sorted({function.full_name for function in functions})
        changes = Changes(since=version, functions=names, unread=unread)
    except NoReleaseError as lack:
        changes.no_release = str(lack)
    except (RunnerError, UsageError) as error:
        changes.trouble = journal.redact(str(error))
    # A new mapping, since another thread may be writing the record.
    journal.record.changes = journal.record.changes | {wheel.candidate.filename: changes}
    return functions


@contextmanager
def finding_changes(preparations: list[Preparation], releases: Releases, journal: Journal) -> Iterator[None]:
    """Each job waits for the result, since it is to tell which of the functions ran."""
    pool = ThreadPoolExecutor(1)
    found = {}
    try:
        for preparation in preparations if _is_wanted(journal.record) else ():
            for wheel in (wheel for wheel in preparation.wheels if wheel.candidate.sha256 not in found):
                search = pool.submit(_find, wheel, preparation.environment, releases, journal)
                found[wheel.candidate.sha256] = search
            preparation.changes = found
        yield
    finally:
        with shielded():
            pool.shutdown()
