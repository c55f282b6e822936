"""The command that tells how strong a gate is."""

from typing import Any

import click

from acceptance.cli import options
from acceptance.cli.accept import request_of
from acceptance.cli.options import PATH, Duration, ManyValues
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

_COUNT = click.IntRange(min=1)


@click.command(cls=ManyValues)
@options.config
@options.candidates
@options.cases
@click.option("--output", type=PATH, default="acceptance-mutants", show_default=True, help="For the report.")
@click.option("--budget", type=Duration(), default="10m", show_default=True, help="For the whole command.")
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the order of the edits.")
@click.option("--changed", is_flag=True, help="Only lines that differ from the last release's.")
@click.option("--only", multiple=True, metavar="PATTERN...", help="Only these files, like 'trl/trainer/*'.")
@click.option("--edits", type=_COUNT, metavar="N", help="Only the first N edits.")
@click.option("--jobs", type=_COUNT, metavar="N", help="How many edits to try at once.")
@click.option("--resume", is_flag=True, help="Refuse to start unless --output has edits to go on from.")
@click.option("--offline", is_flag=True, help="Use cached packages and models only.")
@options.gpu_wait
@options.releases_index
@options.quick_start
@click.pass_obj
def mutate(redact: Redactor, /, **given: Any) -> int:
    """Make random one-line edits to the candidates, and report those that the cases miss."""
    from acceptance.mutation.campaign import Allowance, Campaign
    from acceptance.mutation.drawing import Choice
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.mutants import as_lines
    from acceptance.reporting.progress import Progress

    choice = Choice(given.pop("seed"), given.pop("changed"), given.pop("only"))
    allowance = Allowance(given.pop("budget"), given.pop("edits"), given.pop("jobs"))
    request = request_of(redact, quick_start=options.take_quick_start(given), fail_fast=False, **given)
    with Progress(LastingConsole(stderr=True)) as progress:
        document = Campaign(request, choice, allowance, redact, progress).carry_out()
    for line in (*as_lines(document), f"Report: {request.output / 'mutants.md'}"):
        LastingConsole().out(inert(redact(line)), highlight=False)
    return 0
