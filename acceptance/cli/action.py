"""What the composite actions run. Input `gpu-wait` arrives as ACCEPT_GPU_WAIT, and so on.

Not INPUT_*: `act` sets those by itself, which would hide a mapping that is missing on GitHub.
"""

import os
import re
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acceptance.cli import options
from acceptance.cli.accept import carry_out_run, request_of
from acceptance.cli.blame import carry_out_blame
from acceptance.cli.options import PATH, Decorated, Duration
from acceptance.cli.project import carry_out_plan
from acceptance.cli.release import carry_out_gate, carry_out_verify
from acceptance.errors import EXIT_CODES, AcceptanceError, UsageError
from acceptance.redaction import Redactor

if TYPE_CHECKING:
    from acceptance.contracts.verdict import Verdict

_ARTIFACT_CASES = 100


def _input(name: str, **settings: Any) -> Callable[[Decorated], Decorated]:
    return click.option(f"--{name}", envvar=f"ACCEPT_{name.upper().replace('-', '_')}", **settings)


def _quick_start(command: Decorated) -> Decorated:
    for name, kind in (("model", str), ("recipe", str), ("device", str), ("ranks", int)):
        command = _input(name, type=kind)(command)
    return command


def _paths(text: str | None) -> tuple[str, ...]:
    """One on each line, or several with quotes as in a shell. Nothing is expanded but globs, later."""
    lines = [line.strip() for line in (text or "").splitlines() if line.strip()]
    try:
        return tuple(
            word for line in lines for word in ([line] if os.path.lexists(line) else shlex.split(line))
        )
    except ValueError as error:
        raise UsageError(f"The paths {text!r} cannot be read: {error}.", "Put one on each line.") from None


def _names(text: str | None) -> tuple[str, ...]:
    """Apart by spaces, lines or commas; but not by the commas between a pin's extras."""
    return tuple(re.findall(r"(?:[^\s,\[]|\[[^\]]*\]?)+", text or ""))


def _temporary() -> Path:
    return Path(os.environ.get("RUNNER_TEMP") or tempfile.gettempdir())


def _attempt() -> str:
    return os.environ.get("GITHUB_RUN_ATTEMPT") or "1"


def _conclude(verdict: "Verdict", **outputs: object) -> None:
    from acceptance.reporting.github import set_outputs, tell_github

    set_outputs({"status": verdict.status} | outputs)
    tell_github(verdict, click.echo)


@click.group(hidden=True)
def action() -> None:
    """For action.yml and its siblings."""
    from acceptance.reporting.github import set_outputs

    set_outputs({"status": "inconclusive"})  # It stands if the step ends without a verdict.


@action.command()
@_input("wheels")
@_input("from-index")
@_input("config", type=PATH)
@_input("cases")
@_quick_start
@_input("executor", type=options.EXECUTOR, default="local")
@_input("gpu-wait", type=Duration(), default="2h")
@_input("output", type=PATH)
@_input("upload-evidence", type=bool, default=True)
@_input("fail-fast", type=bool, default=False)
@_input("offline", type=bool, default=False)
@_input("index-url")
@_input("lock")
@_input("compare-with")
@_input("blame", type=bool, default=False)
@click.pass_obj
def run(redact: Redactor, /, **given: Any) -> int:
    from acceptance.reporting.github import rejection_mark, set_outputs
    from acceptance.storage import read_one_run

    temporary = _temporary()
    output: Path = (given.pop("output") or temporary / f"acceptance-{secrets.token_hex(4)}").absolute()
    pins, upload = _names(given.pop("from_index")), given.pop("upload_evidence")
    wheels = _paths(given.pop("wheels")) or (() if pins else ("dist",))

    def announce(run_id: str, cases: tuple[str, ...]) -> None:
        # The gate downloads the first kind only. The run's id keeps two jobs of one case apart.
        kind = "acceptance-index" if pins else "acceptance-evidence"
        name = f"{kind}-{'+'.join(cases)[:_ARTIFACT_CASES]}-attempt-{_attempt()}-{run_id[:8]}"
        set_outputs({"evidence": output, "artifact": name if upload else ""})

    blames, earlier = given.pop("blame"), tuple(map(Path, _paths(given.pop("compare_with"))))
    quick_start, cases = options.take_quick_start(given), _names(given.pop("cases"))
    given |= {"quick_start": quick_start, "case": cases, "wheels": wheels, "pins": pins}
    verdict, code = carry_out_run(redact, compare_with=earlier, on_start=announce, output=output, **given)
    rejected = tuple(case.name for case in verdict.cases if case.status == "rejected")
    if verdict.status == "rejected" and wheels:
        every = [case.name for case in verdict.cases]
        click.echo(rejection_mark(read_one_run(output).run, list(rejected) or every))
    try:
        if blames and earlier and rejected:
            given |= {"case": rejected, "output": temporary / f"acceptance-blame-{secrets.token_hex(4)}"}
            findings = carry_out_blame(redact, request_of(redact, **given), output, earlier[0])
            verdict.notes[:0] = [redact(f"{case}: {finding.message}") for case, finding in findings.items()]
    except AcceptanceError as error:
        verdict.notes.insert(0, redact(f"No dependency could be blamed: {error}"))
    finally:
        _conclude(verdict, digest=verdict.digest)
    return code


def _evidence(text: str | None) -> tuple[Path, ...]:
    """What the action's own download step left, unless the workflow names folders."""
    if paths := _paths(text):
        return tuple(map(Path, paths))
    if not (folder := os.environ.get("ACCEPT_DOWNLOADED")):
        raise UsageError("There is no evidence.", "Name its folder in the input 'evidence'.")
    Path(folder).mkdir(parents=True, exist_ok=True)  # The step makes none when it finds no artifact.
    return (Path(folder),)


@action.command()
@_input("config", type=PATH)
@_quick_start
@_input("evidence")
@_input("dist", type=PATH, default="dist")
@_input("index-url")
@_input("offline", type=bool, default=False)
@_input("stage", type=PATH, default="acceptance-staged")
@_input("token")
@_input("rehearsal", type=bool, default=False)
@click.pass_obj
def gate(redact: Redactor, /, evidence: str | None, token: str | None, **given: Any) -> int:
    from acceptance.release.attempts import earlier_attempts

    redact.learn(token, "TOKEN")
    statement = given["stage"] / "statement.json"
    quick_start = options.take_quick_start(given)
    verdict, outputs = carry_out_gate(
        redact,
        quick_start=quick_start,
        evidence=_evidence(evidence),
        statement=statement,
        earlier=earlier_attempts(token),
        **given,
    )
    if "statement" in outputs:
        # A matrix may have a gate in each job, and two artifacts cannot share a name.
        name = f"acceptance-statement-attempt-{_attempt()}-{secrets.token_hex(4)}"
        (folder := _temporary() / name).mkdir()
        shutil.copy(statement, folder)
        outputs |= {"artifact": name, "artifact-folder": folder}
    _conclude(verdict, digest=verdict.digest, **outputs)
    return EXIT_CODES[verdict.status]


@action.command()
@_input("evidence")
@_input("dist", type=PATH)
@_input("index-url")
@_input("wait", type=Duration(), default="15m")
@click.pass_obj
def verify(
    redact: Redactor, evidence: str | None, dist: Path | None, index_url: str | None, wait: float
) -> int:
    from acceptance.environment.archives import name_and_version

    verdict = carry_out_verify(redact, _evidence(evidence), dist, index_url, wait)
    pins = sorted({"==".join(name_and_version(file.filename)) for file in verdict.candidates})
    _conclude(verdict, pins=" ".join(pins))
    return EXIT_CODES[verdict.status]


@action.command()
@_input("config", type=PATH)
@_input("cases")
@_input("gpu-wait", type=Duration(), default="2h")
@_input("wheels")
@click.pass_obj
def plan(
    redact: Redactor, config: Path | None, cases: str | None, gpu_wait: float, wheels: str | None
) -> int:
    from acceptance.reporting.github import set_outputs

    matrix, lock = carry_out_plan(redact, config, _names(cases), gpu_wait, _paths(wheels))
    set_outputs({"matrix": matrix, "lock": lock})
    return 0
