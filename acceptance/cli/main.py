"""The commands, and the one place where an error becomes a message and an exit code."""

import io
import os
import sys
import traceback
from typing import NoReturn

import click

from acceptance.cli import accept, host
from acceptance.errors import EXIT_CODES, AcceptanceError, Cancelled, UsageError, describe_os_error
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert
from acceptance.scheduling.signals import cancellable


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="train-acceptance")
def commands() -> None:
    """Let a training library's wheel be released only if training with it is right.

    Exit codes: 0 passed, 1 rejected, 2 bad usage or config, 3 inconclusive, 130 or 143 cancelled.
    """


for command in (accept.run, accept.gate, accept.demo, accept.schema, host.gpus, host.doctor, host.runner):
    commands.add_command(command)


def invoke(arguments: list[str]) -> int:
    redact = Redactor(os.environ)
    try:
        with cancellable():
            return int(commands.main(arguments, "train-acceptance", standalone_mode=False, obj=redact))
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        click.echo(inert(redact(shown.getvalue())), err=True, nl=False)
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
    return code


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A job's log may not fit the locale.
    sys.exit(invoke(sys.argv[1:]))
