"""The commands that set a project up."""

import json
from pathlib import Path
from typing import Literal

import click

from acceptance.cli import options
from acceptance.cli.options import PATH, ManyValues
from acceptance.errors import UsageError, all_of
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert


@click.command()
@click.option(
    "--device", type=click.Choice(["cuda", "cpu"]), help="[default: cuda if this machine has a GPU]"
)
@click.option("--action", metavar="OWNER/REPO@REF", help="Where the workflow takes this tool from.")
def init(device: Literal["cuda", "cpu"] | None, action: str | None) -> int:
    """Write a config and a workflow for the project in this folder."""
    from acceptance.project.scaffold import scaffold

    for line in scaffold(Path(), device, action):
        click.echo(inert(line))
    return 0


def carry_out_plan(
    redact: Redactor, config: Path | None, case: tuple[str, ...], gpu_wait: float, wheels: tuple[str, ...]
) -> tuple[str, str]:
    """The matrix and, if there are wheels, the lock, each as one line of JSON."""
    from acceptance.pipeline.locking import make_lock
    from acceptance.planning.cases import plan_cases
    from acceptance.planning.config_file import ConfigError, choose_config
    from acceptance.project.forecast import forecast
    from acceptance.project.matrix import job_matrix

    try:
        loaded = choose_config(config)
    except ConfigError as error:
        try:
            if error.rest:
                plan_cases(error.rest.config.cases, error.rest)
        except UsageError as more:
            raise all_of([error, more]) from None
        raise
    redact.learn(loaded.config.model_dump(mode="json"))
    cases = loaded.with_needed(case)
    planned = plan_cases(cases, loaded).values()  # A bad case is found before it has waited for a runner.
    lines = [line for one in planned for line in (*one.notes, *forecast(one))]
    for line in dict.fromkeys([*lines, *loaded.refusals]):
        click.echo(inert(redact(line)), err=True)
    matrix = json.dumps(job_matrix(loaded, case, gpu_wait))
    return matrix, make_lock(loaded, cases, wheels, redact).model_dump_json() if wheels else ""


@click.command(cls=ManyValues)
@options.config
@options.cases
@options.gpu_wait
@click.option(
    "--wheel", "wheels", multiple=True, metavar="PATH|DIR|GLOB...", help="The candidates, for --lock."
)
@click.option("--lock", type=PATH, metavar="FILE", help="Resolve once, for each leg's run --lock.")
@click.pass_obj
def plan(
    redact: Redactor,
    config: Path | None,
    case: tuple[str, ...],
    gpu_wait: float,
    wheels: tuple[str, ...],
    lock: Path | None,
) -> int:
    """Print the cases as a GitHub job matrix."""
    from acceptance.storage import write_atomically

    if bool(wheels) != bool(lock):
        raise UsageError("--wheel and --lock go together.", "Give both, or neither.")
    matrix, pins = carry_out_plan(redact, config, case, gpu_wait, wheels)
    if lock:
        write_atomically(lock, pins + "\n")
    click.echo(matrix)
    return 0


@click.command()
@click.argument(
    "document",
    type=click.Choice(["config", "host", "lock", "run", "launch", "rank", "verdict", "mutants"]),
    default="config",
)
def schema(document: str) -> int:
    """Print a document's JSON Schema."""
    from acceptance.contracts.schemas import schema_text

    click.echo(schema_text(document), nl=False)
    return 0
