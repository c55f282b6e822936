"""`lease`: a person's own command, on GPUs from the same queue as the runs'."""

import os
import secrets
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import which

from acceptance.contracts.host import GpuLimits
from acceptance.environment.variables import lease_variables
from acceptance.errors import UsageError
from acceptance.scheduling.gpu_monitor import GpuMonitor
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want

_LOOK_SECONDS = 0.5


def _is_in_the_foreground() -> bool:
    with suppress(OSError), Path(os.ctermid()).open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextmanager
def _signals_passed_to(children: list["subprocess.Popen[bytes]"]) -> Iterator[None]:
    """The command decides what a signal means. A terminal sends its Ctrl-C to the command by itself."""

    def pass_on(number: int, _frame: object) -> None:
        if number != signal.SIGINT or not _is_in_the_foreground():
            for child in children:
                child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run(command: Sequence[str], held: Lease, *, numbered: bool) -> int:
    """The command inherits the locks, so its GPUs stay leased if this process is killed."""
    variables = {**os.environ, **lease_variables(held, numbered=numbered)}
    monitor = GpuMonitor(held)
    children: list[subprocess.Popen[bytes]] = []
    with _signals_passed_to(children):
        child = subprocess.Popen(command, env=variables, pass_fds=held.holds)
        children.append(child)
        while child.poll() is None:
            monitor.look()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_LOOK_SECONDS)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def run_leased(
    command: Sequence[str],
    want: Want,
    limits: GpuLimits,
    patience: float,
    on_wait: Callable[[str], None],
    *,
    numbered: bool,
) -> int:
    """The command's exit code. Others see its name, and not its arguments, which may hold a token."""
    if not which(command[0]):
        raise UsageError(f"There is no command {command[0]}.", "Check its name, and that it may be run.")
    applicant = Applicant(secrets.token_hex(8), limits.for_people, patience)
    with lease(applicant, Path(command[0]).name, want, on_wait) as held:
        return _run(command, held, numbered=numbered)
