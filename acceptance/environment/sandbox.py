"""Where a candidate's code runs: in a plain process, or in a container."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from acceptance.environment.mounts import Mount
from acceptance.scheduling.processes import Invocation


def writable(*paths: Path) -> list[Mount]:
    return [Mount(path, path, writable=True) for path in paths]


def readable(paths: Iterable[Path]) -> list[Mount]:
    return [Mount(path.resolve(), path) for path in paths if path.exists()]


@dataclass(frozen=True)
class Access:
    """All that a command needs of the host. Paths are the same inside a container as outside."""

    mounts: Sequence[Mount]
    gpus: Sequence[str] = ()
    network: bool = False


class Sandbox:
    """A plain process, which sees all that its user does."""

    image: str | None = None

    def invocation(
        self, words: Sequence[str | Path], variables: Mapping[str, str], cwd: Path, access: Access
    ) -> Invocation:
        return Invocation([str(word) for word in words], variables, cwd)
