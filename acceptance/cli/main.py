"""The commands, and the one place where an error becomes a message and an exit code."""

import gc
import io
import os
import sys
import traceback
from typing import NoReturn

import click

from acceptance import __version__
from acceptance.cli import accept, action, blame, host, mutate, project, release, runner
from acceptance.errors import EXIT_CODES, AcceptanceError, Cancelled, UsageError, describe_os_error
from acceptance.planning.host_file import host_settings_applied
from acceptance.redaction import Redactor
from acceptance.reporting.text import annotation, inert
from acceptance.scheduling.signals import cancellable


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@click.pass_context
def commands(context: click.Context) -> None:
    """Let a training library's wheel be released only if training with it is right.

    Exit codes: 0 passed, 1 rejected, 2 bad usage or config, 3 inconclusive, 130 or 143 cancelled.
    """
    # These use neither the cache nor the network, and a leased command keeps its user's own variables.
    if context.invoked_subcommand not in ("schema", "init", "report", "lease"):
        context.with_resource(host_settings_applied())
        context.obj.learn(os.environ.get("HTTPS_PROXY"), "proxy")


for command in (
    *(accept.run, accept.demo, accept.report, blame.blame, mutate.mutate, release.gate, release.verify),
    *(project.init, project.plan, project.schema, host.gpus, host.lease, host.doctor),
    *(runner.runner, action.action),
):
    commands.add_command(command)


def _annotate(arguments: list[str], message: str) -> None:
    if arguments[:1] == ["action"]:
        click.echo(annotation("error", "train-acceptance", message))


def invoke(arguments: list[str]) -> int:
    redact = Redactor(os.environ)
    try:
        with cancellable():
            return int(commands.main(arguments, "train-acceptance", standalone_mode=False, obj=redact))
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        click.echo(inert(redact(shown.getvalue())), err=True, nl=False)
        _annotate(arguments, redact(error.format_message()))
        return UsageError.exit_code
    except (AcceptanceError, Cancelled) as error:
        message, code = str(error), error.exit_code
    except OSError as error:
        message, code = describe_os_error(error), EXIT_CODES["inconclusive"]
    except Exception:
        # Python's own exit code, 1, would say that the wheel was rejected.
        message = f"train-acceptance itself failed. Please report this:\n{traceback.format_exc()}"
        code = EXIT_CODES["inconclusive"]
    click.echo(f"error: {inert(redact(message))}", err=True)
    _annotate(arguments, redact(message))
    return code


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A job's log may not fit the locale.
    # A short command is mostly imports, whose objects the collector would search again and again, in vain.
    gc.set_threshold(100_000)
    code = invoke(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
