"""The commands that look after the runners of a host."""

import json
import os
import shlex
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from acceptance.cli import options
from acceptance.cli.options import PATH
from acceptance.errors import RunnerError
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

if TYPE_CHECKING:
    from acceptance.host.service import Service, Step

_some = click.option("--name", help="Only this runner.  [default: all]")
_name = click.option("--name", default="gpu", show_default=True, help="Tells the runners of one host apart.")
_root = click.option(
    "--root", type=PATH, default="/", help="Put the files below here, and leave systemd alone."
)
_dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and change nothing.")
_settings = click.argument("settings", type=PATH)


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
@click.pass_obj
def install(
    redact: Redactor,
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
    from acceptance.host.exposure import ensure_not_exposed
    from acceptance.host.github import GitHub
    from acceptance.host.service import Service

    service = Service(name, root.resolve())
    named = [label.strip() for label in labels.split(",") if label.strip()]
    settings = service.settings(url, api_url, token_file.absolute(), user, runner_dir.resolve(), named, group)
    try:
        ensure_not_exposed(GitHub(settings.url, settings.api_url, settings.token_file, redact), group)
    except RunnerError as error:
        if not dry_run:
            raise
        click.echo(inert(redact(f"warning: the install itself would stop here. {error}")), err=True)
    return _carry_out(service, list(service.installation(settings, runner_dir.resolve())), dry_run)


@runner.command()
@_name
@_root
@_dry_run
def uninstall(name: str, root: Path, dry_run: bool) -> int:
    """Stop the service, and remove what install wrote."""
    from acceptance.host.service import Service

    service = Service(name, root.resolve())
    return _carry_out(service, list(service.removal()), dry_run)


def _say(lines: Iterable[object]) -> int:
    for line in lines:
        click.echo(inert(str(line)))
    return 0


@runner.command()
def clean() -> int:
    """Remove what killed runs left, and keep the cache under its limit."""
    from acceptance.host import cleaning
    from acceptance.planning.host_file import load_host

    return _say(cleaning.clean(load_host()))


@runner.command()
@_some
@_root
@options.as_json
@click.pass_obj
def status(redact: Redactor, name: str | None, root: Path, as_json: bool) -> int:
    """Show what each runner is doing."""
    from acceptance.host.fleet import Fleet

    statuses = Fleet(root.resolve(), redact, name).statuses()
    if not as_json:
        return _say(statuses)
    click.echo(json.dumps([one.model_dump(mode="json") for one in statuses], indent=1))
    return 0


@runner.command()
@_some
@_root
@click.option("--wait", is_flag=True, help="Return only once the running jobs have ended.")
@click.pass_obj
def drain(redact: Redactor, name: str | None, root: Path, wait: bool) -> int:
    """Let the running job end, and take no new one."""
    from acceptance.host.fleet import Fleet

    return _say(Fleet(root.resolve(), redact, name).drain(wait=wait))


@runner.command()
@_some
@_root
@click.pass_obj
def resume(redact: Redactor, name: str | None, root: Path) -> int:
    """Take jobs again, after a drain."""
    from acceptance.host.fleet import Fleet

    return _say(Fleet(root.resolve(), redact, name).resume())


@runner.command()
@click.argument("source")
@_root
@click.pass_obj
def upgrade(redact: Redactor, source: str, root: Path) -> int:
    """Install SOURCE, a clone or anything else that pip takes, once no job is running."""
    from acceptance.host.fleet import Fleet

    redact.learn(source, "index")
    os.umask(0o022)  # The runner's user must be able to read the new code.
    return _say(Fleet(root.resolve(), redact).upgrade(source))


@runner.command(hidden=True)
@_root
@click.pass_obj
def refresh(redact: Redactor, root: Path) -> int:
    """For upgrade: write each runner's files again, as this release has them."""
    from acceptance.host.fleet import Fleet
    from acceptance.host.registration import Registration

    for service in Fleet(root.resolve(), redact).services:
        settings = Registration(service.settings_file, redact).settings
        _carry_out(service, list(service.files(settings, service.runner_folder)), dry_run=False)
    return 0


@runner.command(hidden=True)
def variables() -> int:
    """For the unit: the proxy of the host settings, as a shell would export it."""
    from acceptance.planning.host_file import load_host, proxy_variables

    for name, value in proxy_variables(load_host()).items():
        click.echo(f"export {name}={shlex.quote(value)}")
    return 0


@runner.command(hidden=True)
@_settings
@click.pass_obj
def register(redact: Redactor, settings: Path) -> int:
    """For the unit: get the config of one ephemeral runner."""
    from acceptance.host.registration import Registration

    registration = Registration(settings, redact)
    if registration.pause and not registration.is_drained:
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
