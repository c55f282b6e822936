"""`runner clean`: removes what our own killed runs left, and prunes the cache."""

from collections.abc import Iterator
from contextlib import suppress

from acceptance.cache import cache_folder
from acceptance.contracts.host import Host
from acceptance.environment.engine import find_engine
from acceptance.errors import RunnerError
from acceptance.pipeline.pruning import prune
from acceptance.pipeline.workspace import remove_dead_containers, remove_dead_runs


def clean(host: Host) -> Iterator[str]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with suppress(RunnerError):  # With no engine that answers, there is no container to remove.
        engine = find_engine(host.containers, cache_folder())
        yield from (f"Removed the container {name}." for name in remove_dead_containers(engine))
    remove_dead_runs()
    yield from prune(host)
