"""Imports modules in a child process, where a crash can be survived and named."""

import json
from collections.abc import Callable
from pathlib import Path

from acceptance.contracts.run import ImportResult
from acceptance.errors import RunnerError
from acceptance.scheduling.logs import ran_out_of_disk, signal_name
from acceptance.scheduling.processes import Outcome
from acceptance.scheduling.tracebacks import excerpt
from acceptance.storage import read_regular, write_atomically

_PROGRAM = """
import faulthandler, gc, importlib, json, sys
faulthandler.enable()
gc.disable()
with open(sys.argv[1], "w") as report:
    for name in sys.argv[2:]:
        module = importlib.import_module(name)
        print(json.dumps(module.__dict__.get("__file__")), file=report, flush=True)
gc.freeze()
"""
_TAIL_LINES = 12
_KILLED = (-9, 128 + 9)


def _failure(outcome: Outcome, lines: list[str], timeout: float) -> str:
    if outcome.timed_out:
        return f"it hung for {timeout:g} s"
    # A container's init reports a signal as 128 plus its number.
    if outcome.exit_code < 0 or 128 < outcome.exit_code < 160:
        return f"the process died of {signal_name(abs(outcome.exit_code) % 128)}"
    return lines[-1] if lines and outcome.exit_code else f"the process exited with {outcome.exit_code}"


def try_imports(
    python: Callable[[list[str]], Outcome],
    modules: list[str],
    folder: Path,
    timeout: float,
    redact: Callable[[str], str],
) -> list[ImportResult]:
    results: list[ImportResult] = []
    report = folder / "imports.jsonl"
    while pending := modules[len(results) :]:
        write_atomically(report, "")
        outcome = python(["-c", _PROGRAM, str(report), *pending])
        origins = [json.loads(line) for line in read_regular(report).splitlines()]
        failed = bool(outcome.exit_code) or len(origins) < len(pending)
        if failed and ran_out_of_disk(outcome.output, folder):
            raise RunnerError("The disk filled up during the imports.", "Free some space, then run again.")
        if outcome.exit_code in _KILLED and not outcome.timed_out:
            raise RunnerError("The imports were ended by SIGKILL, from outside the run.", "Run again.")
        if failed and len(origins) == len(pending):
            origins.pop()  # All imported, and then the process could not exit.
        results += [ImportResult(module=name, origin=at) for name, at in zip(pending, origins, strict=False)]
        if failed:
            lines = excerpt(redact(outcome.output), _TAIL_LINES)
            error = _failure(outcome, lines, timeout)
            results.append(ImportResult(module=modules[len(results)], error=error, log_tail=lines))
    return results
