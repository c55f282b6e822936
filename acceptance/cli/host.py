"""The commands that look after a host."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from acceptance.cli.options import PATH
from acceptance.errors import EXIT_CODES
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

if TYPE_CHECKING:
    from acceptance.host.service import Service, Step

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_name = click.option("--name", default="gpu", show_default=True, help="Tells the runners of one host apart.")
_root = click.option(
    "--root", type=PATH, default="/", help="Put the files below here, and leave systemd alone."
)
_dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and change nothing.")
_settings = click.argument("settings", type=PATH)


@click.command()
@_json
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
@_json
@click.option("--markdown", type=PATH, metavar="FILE", help="Also write a record of the validation.")
@click.option("--offline", is_flag=True, help="Check that cached packages, images and models will do.")
@click.pass_obj
def doctor(redact: Redactor, config: Path | None, as_json: bool, markdown: Path | None, offline: bool) -> int:
    """Check that this host can run the cases, and fetch their images and models."""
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
        found = Doctor(loaded, load_host(), redact, offline=offline).examine(
            lambda topic: progress.stage("checking", topic)
        )
    if as_json:
        click.echo(found.model_dump_json(indent=1))
    else:
        found.show(LastingConsole())
    if markdown:
        write_atomically(markdown, found.as_markdown())
    return 0 if found.fit else EXIT_CODES["inconclusive"]


@click.group()
def runner() -> None:
    """Run ephemeral GitHub runners on this host, as a systemd service."""


def _carry_out(service: "Service", steps: list["Step"], dry_run: bool) -> int:
    if not dry_run:
        service.ensure_allowed()
    os.umask(0o022)  # The runner's user must be able to enter the new folders.
    for step in steps:
        click.echo(inert(f"{'would ' * dry_run}{step}"))
        if not dry_run:
            step.carry_out()
        elif step.content:
            click.echo("".join(f"    {inert(line)}\n" for line in step.content.splitlines()))
    return 0


@runner.command()
@click.option(
    "--url", required=True, help="The repository or organisation, like https://github.com/org/repo."
)
@click.option("--token-file", type=PATH, required=True, help="Holds a token that may register runners.")
@click.option("--user", required=True, help="The account that jobs run as.")
@click.option("--runner-dir", type=PATH, required=True, help="GitHub's runner, unpacked.")
@click.option("--labels", default="linux,gpu", show_default=True, help="Beside self-hosted.")
@click.option("--group", type=click.IntRange(1), default=1, show_default=True, help="The runner group's id.")
@click.option("--api-url", help="GitHub's API.  [default: derived from --url]")
@_name
@_root
@_dry_run
def install(
    url: str,
    token_file: Path,
    user: str,
    runner_dir: Path,
    labels: str,
    group: int,
    api_url: str | None,
    name: str,
    root: Path,
    dry_run: bool,
) -> int:
    """Write the unit and the job hooks, and start the service."""
    from acceptance.host.service import Service

    service, named = (
        Service(name, root.resolve()),
        [label.strip() for label in labels.split(",") if label.strip()],
    )
    steps = service.installation(
        url, api_url, token_file.absolute(), user, runner_dir.resolve(), named, group
    )
    return _carry_out(service, list(steps), dry_run)


@runner.command()
@_name
@_root
@_dry_run
def uninstall(name: str, root: Path, dry_run: bool) -> int:
    """Stop the service, and remove what install wrote."""
    from acceptance.host.service import Service

    service = Service(name, root.resolve())
    return _carry_out(service, list(service.removal()), dry_run)


@runner.command()
def clean() -> int:
    """Remove what killed runs left, and keep the cache under its limit."""
    from acceptance.host import cleaning
    from acceptance.planning.host_file import load_host

    for line in cleaning.clean(load_host()):
        click.echo(inert(line))
    return 0


@runner.command(hidden=True)
@_settings
@click.pass_obj
def register(redact: Redactor, settings: Path) -> int:
    """For the unit: get the config of one ephemeral runner."""
    from acceptance.host.registration import Registration

    registration = Registration(settings, redact)
    if registration.pause:
        click.echo(f"The last start failed. Waiting {registration.pause:g} s.")
        time.sleep(registration.pause)
    click.echo(f"Registered {registration.register()}.")
    return 0


@runner.command(hidden=True)
@_settings
@click.pass_obj
def deregister(redact: Redactor, settings: Path) -> int:
    """For the unit: remove a runner that ended without a job."""
    from acceptance.host.registration import Registration

    Registration(settings, redact).deregister()
    return 0
