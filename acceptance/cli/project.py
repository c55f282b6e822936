"""The commands that set a project up."""

import json
from pathlib import Path
from typing import Literal

import click

from acceptance.cli import options
from acceptance.cli.options import PATH, ManyValues
from acceptance.errors import UsageError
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
    from acceptance.planning.cases import notes_of, plan_case
    from acceptance.planning.config_file import choose_config
    from acceptance.project.matrix import job_matrix

    loaded = choose_config(config)
    redact.learn(loaded.config.model_dump(mode="json"))
    cases = loaded.with_needed(case)
    # A bad case is found here, before it has waited for a runner.
    for note in notes_of(plan_case(name, chosen, loaded) for name, chosen in cases.items()):
        click.echo(inert(redact(note)), err=True)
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
    type=click.Choice(["config", "host", "lock", "run", "launch", "rank", "verdict"]),
    default="config",
)
def schema(document: str) -> int:
    """Print a document's JSON Schema."""
    from acceptance.contracts.schemas import schema_text

    click.echo(schema_text(document), nl=False)
    return 0
