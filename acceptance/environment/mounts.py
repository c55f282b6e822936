"""`mounts` for a plain process, which already sees the whole host."""

from pathlib import Path

from acceptance.contracts.config import Environment
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile


def mount_links(environment: Environment, config: ConfigFile) -> dict[Path, Path]:
    """The links to make in a job's working directory, each with its source."""
    links = {}
    for mount in environment.mounts:
        name, _, rest = mount.removesuffix(":ro").removesuffix(":rw").partition(":")
        source, target = config.locate(name), Path(rest or name)
        if not source.exists():
            raise UsageError(f"mounts: {source} does not exist.", "Correct the path.")
        if not target.is_absolute() and ".." not in target.parts and target.parts:
            links[target] = source
        elif rest and target != source:
            raise UsageError(
                f"mounts: without a container, {name} cannot appear at {rest}.",
                "Give a relative target, which is linked into the job's working directory.",
            )
    return links
