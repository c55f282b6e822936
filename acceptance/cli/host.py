"""The commands that look at a host, and share its GPUs."""

from functools import partial
from pathlib import Path

import click

from acceptance.cli import options
from acceptance.cli.options import PATH
from acceptance.errors import EXIT_CODES
from acceptance.redaction import Redactor


@click.command()
@options.as_json
def gpus(as_json: bool) -> int:
    """Show each GPU's state, who holds it, and who is waiting."""
    from acceptance.host.state import host_state, show_state
    from acceptance.planning.host_file import load_host
    from acceptance.reporting.console import LastingConsole

    state = host_state(load_host().gpus)
    if as_json:
        click.echo(state.model_dump_json(indent=1))
    else:
        show_state(LastingConsole(), state)
    return 0


@click.command()
@click.option("--config", type=PATH, help="Check for these cases.  [default: acceptance.yml, if it exists]")
@options.as_json
@click.option("--markdown", type=PATH, metavar="FILE", help="Also write a record of the validation.")
@click.option("--offline", is_flag=True, help="Check that cached packages, images and models will do.")
@options.executor
@click.option("--gpu-wait", type=options.Duration(), default="1m", show_default=True, help="For each trial.")
@click.pass_obj
def doctor(
    redact: Redactor,
    config: Path | None,
    as_json: bool,
    markdown: Path | None,
    offline: bool,
    executor: str,
    gpu_wait: float,
) -> int:
    """Check that this host or its cluster can run the cases, and fetch their images and models."""
    from acceptance.host.doctor import Doctor
    from acceptance.planning.config_file import load_config
    from acceptance.planning.host_file import load_host
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress
    from acceptance.storage import write_atomically

    default = Path("acceptance.yml")
    loaded = load_config(config or default) if config or default.exists() else None
    redact.learn(loaded and loaded.config.model_dump(mode="json"))
    with Progress(LastingConsole(stderr=True)) as progress:
        on_slurm = executor == "slurm"
        examiner = Doctor(loaded, load_host(), redact, offline=offline, on_slurm=on_slurm, gpu_wait=gpu_wait)
        found = examiner.examine(lambda topic: progress.stage("checking", topic))
    if as_json:
        click.echo(found.model_dump_json(indent=1))
    else:
        found.show(LastingConsole())
    if markdown:
        write_atomically(markdown, found.as_markdown())
    return 0 if found.fit else EXIT_CODES["inconclusive"]


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", "count", type=click.IntRange(1), default=1, show_default=True, help="How many.")
@options.gpu_wait
@click.option("--numbers", is_flag=True, help="Name the GPUs by number, for programs that cannot read UUIDs.")
@click.argument("command", nargs=-1, required=True)
def lease(count: int, gpu_wait: float, numbers: bool, command: tuple[str, ...]) -> int:
    """Wait in the queue for GPUs, and run your own command on them."""
    from acceptance.host.own_command import run_leased
    from acceptance.planning.host_file import load_host
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress
    from acceptance.scheduling.needs import Want

    # In lines, since a display that is redrawn would stay in the way of the command's own output.
    progress = Progress(LastingConsole(stderr=True, force_terminal=False))
    on_wait = partial(progress.stage, "lease")
    return run_leased(command, Want(count), load_host().gpus, gpu_wait, on_wait, numbered=numbers)
