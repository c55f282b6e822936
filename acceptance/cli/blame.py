"""The command that tells which dependency broke a case."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acceptance.cli import options
from acceptance.cli.accept import request_of
from acceptance.cli.options import PATH, ManyValues
from acceptance.errors import Cancelled, UsageError
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

if TYPE_CHECKING:
    from acceptance.contracts.verdict import Verdict
    from acceptance.pipeline.blame import Finding
    from acceptance.pipeline.request import Request


def _rejected(request: "Request", evidence: Path) -> list[str]:
    from acceptance.checks.judge import judge_run
    from acceptance.storage import read_runs

    if evidence.is_file():
        return list(request.config.select())
    verdicts = map(judge_run, read_runs([evidence]))
    if not (names := [case.name for one in verdicts for case in one.cases if case.status == "rejected"]):
        raise UsageError(f"No case was rejected in {evidence}.", "Name the failed run's output, or a --case.")
    return list(request.config.select(tuple(names)))


def carry_out_blame(
    redact: Redactor, request: "Request", evidence: Path, against: Path
) -> dict[str, "Finding"]:
    from acceptance.pipeline.blame import Blame, read_lock
    from acceptance.pipeline.locking import resolvers
    from acceptance.pipeline.run import Run
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress

    def run(one: "Request", what: str) -> "Verdict":
        click.echo(inert(f"{one.cases[0]}: trying {what}"), err=True)
        with Progress(LastingConsole(stderr=True)) as progress:
            verdict, code = Run(one, redact, progress).execute()
        if code > 128:
            raise Cancelled(code - 128)
        click.echo(inert(f"{one.cases[0]}: {verdict.status}"), err=True)
        return verdict

    cases, findings = request.config.select(request.cases or tuple(_rejected(request, evidence))), {}
    locks = {
        name: (
            read_lock(request, name, against, "--against"),
            read_lock(request, name, evidence, "--evidence"),
        )
        for name in cases
    }
    with resolvers(request.config, request.wheels, redact, request) as resolver_of:
        for name, case in cases.items():
            findings[name] = Blame(request, name, resolver_of(name, [case]), run).find(*locks[name])
            click.echo(inert(redact(f"{name}: {findings[name].message}")))
    return findings


@click.command(cls=ManyValues)
@options.config
@options.candidates
@click.option("--evidence", type=PATH, required=True, metavar="DIR|LOCK", help="The run that failed.")
@click.option("--against", type=PATH, required=True, metavar="DIR|LOCK", help="An earlier run that passed.")
@options.cases
@click.option("--output", type=PATH, default="acceptance-blame", show_default=True, help="For each try.")
@click.option("--offline", is_flag=True, help="Use cached packages and models only.")
@options.executor
@options.gpu_wait
@options.releases_index
@options.quick_start
@click.pass_obj
def blame(redact: Redactor, /, evidence: Path, against: Path, **given: Any) -> int:
    """Find the dependency whose change makes a case fail. Exits with 0 if it names one for each case."""
    request = request_of(redact, quick_start=options.take_quick_start(given), fail_fast=False, **given)
    return int(not all(one.culprits for one in carry_out_blame(redact, request, evidence, against).values()))
