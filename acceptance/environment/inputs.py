"""What a case depends on beside its settings: the user's files that it reads, and the values of variables."""

import fnmatch
import functools
import hashlib
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from acceptance.contracts.plan import CasePlan, Inputs
from acceptance.environment.mounts import Mount
from acceptance.planning.cases import PlannedCase
from acceptance.planning.config_file import ConfigFile
from acceptance.redaction import describes_a_machine, masked_variables

_HASHED_WHOLE = 64 * 2**20
_MOST_IN_A_FOLDER = 1000
_ROUNDS = 20_000
_CHANGED = "changed during the run"
_OF_ONE_JOB = ("GITHUB_*", "RUNNER_*", "ACTIONS_*", "SLURM_*", "PWD", "OLDPWD", "SHLVL", "_")


@functools.cache
def _salted(value: str, run_id: str) -> str:
    """Slow and salted, since the value may be a password and the evidence may be public."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), run_id.encode(), _ROUNDS).hex()[:16]


def _file_digest(path: Path) -> str:
    """A large file counts by its size. Line ends differ between checkouts of one commit."""
    size = path.stat().st_size
    if size > _HASHED_WHOLE:
        return f"{size} bytes"
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _passed_variables(planned: PlannedCase) -> dict[str, str]:
    environment = planned.case.environment
    names = {name for pattern in environment.pass_env for name in fnmatch.filter(os.environ, pattern)}
    names -= {name for pattern in _OF_ONE_JOB for name in fnmatch.filter(names, pattern)}
    return {name: os.environ[name] for name in sorted(names - environment.env.keys())}


def variables_of(planned: PlannedCase, run_id: str) -> Inputs:
    stated = masked_variables(planned.case.environment.env, planned.words)
    return Inputs(
        stated={name: _salted(value, run_id) for name, value in stated.items()},
        passed={name: _salted(value, run_id) for name, value in _passed_variables(planned).items()},
        machine=_salted(platform.node(), run_id),
    )


def _on_the_host(path: Path, mounts: Iterable[Mount]) -> Path:
    """For a path as a container sees it."""
    mount = next((mount for mount in mounts if path.is_relative_to(mount.target)), None)
    return mount.source / path.relative_to(mount.target) if mount else path


def named_in_mounts(planned: PlannedCase, mounts: list[Mount], cwd: Path) -> Iterator[Path]:
    """The mounted files that the case names. Native code may read them, which the probe does not see."""
    yield from (mount.source for mount in mounts if mount.source.is_file() and not mount.writable)
    for text in planned.possible_paths:
        with suppress(OSError, ValueError):
            path = _on_the_host((cwd / text).resolve(), mounts)
            if not text or not any(path.is_relative_to(m.source) and not m.writable for m in mounts):
                continue
            if path.is_dir():
                # Its Python files count only if they are imported.
                yield from islice(
                    (one for one in sorted(path.iterdir()) if one.suffix != ".py"), _MOST_IN_A_FOLDER
                )
            else:
                yield path


def files_read(listing: bytes, mounts: list[Mount]) -> Iterator[Path]:
    """From what the probe wrote. A writable mount holds the job's own caches, so only its code counts."""
    for name in set(listing.split(b"\0")) - {b""}:
        path = _on_the_host(Path(os.fsdecode(name)), mounts)
        if path.suffix == ".py" or not any(m.writable and path.is_relative_to(m.source) for m in mounts):
            yield path


def digests_of(paths: Iterable[Path], config: ConfigFile, since: float) -> dict[str, str]:
    """By each file's name, which is relative within the config's folder. `since` is when the case began."""
    folder, digests = config.locate(".").resolve(), {}
    for path in paths:
        with suppress(OSError):
            if path.is_file() and path != config.path.resolve():
                name = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
                digests[name] = _CHANGED if path.stat().st_mtime > since else _file_digest(path)
    return dict(sorted(digests.items()))


def _changed_file(inputs: Inputs, config: ConfigFile, *, same_machine: bool) -> str | None:
    """A gate on another machine may lack a file that is not in the repository, and cannot compare that."""
    for name, digest in inputs.files.items():
        path = config.locate(name)
        if Path(name).is_absolute() and not same_machine:
            continue
        try:
            if _file_digest(path) != digest:
                return name
        except OSError:
            if path.suffix == ".py" and not Path(name).is_absolute() and path.parent.is_dir():
                return name
    return None


def changed_input(
    plan: CasePlan, run_id: str, planned: PlannedCase, config: ConfigFile, *, resuming: bool
) -> str | None:
    """The name of a file or a variable that is no longer what the case ran with.

    The gate's own step often lacks the variables of `pass-env`, so it compares those that it has. On another
    machine it leaves out those that describe a machine.
    """
    if (then := plan.inputs) is None:
        return None
    now = variables_of(planned, run_id)
    same_machine = now.machine == then.machine
    if resuming:
        passed = now.passed.keys() | then.passed.keys()
    elif same_machine:
        passed = set(now.passed)
    else:
        passed = {name for name in now.passed.keys() & then.passed.keys() if not describes_a_machine(name)}
    changed = [name for name, digest in now.stated.items() if then.stated.get(name) != digest]
    changed += [name for name in sorted(passed) if now.passed.get(name) != then.passed.get(name)]
    if changed:
        return f"value of {changed[0]}"
    return _changed_file(then, config, same_machine=same_machine)
