"""The config's `mounts`."""

from dataclasses import dataclass
from pathlib import Path

from acceptance.contracts.config import Environment
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False


def config_mounts(environment: Environment, config: ConfigFile) -> tuple[list[Mount], dict[Path, Path]]:
    """What a container gets to see, and the links to make in a job's working directory."""
    mounts, links = [], {}
    for mount in environment.mounts:
        name, _, rest = mount.removesuffix(":ro").removesuffix(":rw").partition(":")
        source, target = config.locate(name), Path(rest or name)
        if not source.exists():
            raise UsageError(f"mounts: {source} does not exist.", "Correct the path.")
        if not target.is_absolute() and ".." not in target.parts and target.parts:
            links[target] = source.resolve()
        elif rest and target != source and not (environment.container and target.is_absolute()):
            raise UsageError(
                f"mounts: {name} cannot appear at {rest}.",
                "Give a target inside the job's working directory; without a container no other works.",
            )
        seen_at = target if target.is_absolute() else source.resolve()
        mounts.append(Mount(source.resolve(), seen_at, mount.endswith(":rw")))
    return mounts, links
