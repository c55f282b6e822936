"""The commands, and the one place where an error becomes a message and an exit code."""

import io
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import click

from acceptance.cli.options import ManyValues
from acceptance.errors import EXIT_CODES, AcceptanceError, Cancelled, UsageError, describe_os_error
from acceptance.redaction import Redactor
from acceptance.reporting.console import LastingConsole
from acceptance.reporting.text import inert
from acceptance.scheduling.signals import cancellable

_PATH = click.Path(path_type=Path)
_config = click.option("--config", type=_PATH, default="acceptance.yml", show_default=True, help="The cases.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="train-acceptance")
def commands() -> None:
    """Let a training library's wheel be released only if training with it is right.

    Exit codes: 0 passed, 1 rejected, 2 bad usage or config, 3 inconclusive, 130 or 143 cancelled.
    """


@commands.command(cls=ManyValues)
@_config
@click.option("--wheel", multiple=True, metavar="PATH|DIR|GLOB...", help="Candidate wheels and sdists.")
@click.option("--from-index", multiple=True, metavar="NAME==VERSION...", help="Released versions instead.")
@click.option("--case", multiple=True, metavar="NAME...", help="Run only these cases.")
@click.option(
    "--output", type=_PATH, default="acceptance-output", show_default=True, help="For the evidence."
)
@click.option("--offline", is_flag=True, help="Use cached packages and models only.")
@click.option("--keep-checkpoints", is_flag=True, help="Keep what the trainer saved, in the output.")
@click.pass_obj
def run(
    redact: Redactor,
    config: Path,
    wheel: tuple[str, ...],
    from_index: tuple[str, ...],
    case: tuple[str, ...],
    output: Path,
    offline: bool,
    keep_checkpoints: bool,
) -> int:
    """Install the candidates, train with them, and judge every rank's evidence."""
    from acceptance.pipeline.run import Request, Run
    from acceptance.planning.config_file import load_config
    from acceptance.reporting.progress import Progress
    from acceptance.reporting.terminal import show_verdict

    if bool(wheel) == bool(from_index):
        raise UsageError(
            "Name the candidates with either --wheel or --from-index.", "For example: --wheel dist"
        )
    loaded = load_config(config)
    redact.learn(loaded.config.model_dump(mode="json"))
    request = Request(loaded, wheel, from_index, case, output, offline, keep_checkpoints)
    with Progress(LastingConsole(stderr=True)) as progress:
        verdict, code = Run(request, redact, progress).execute()
    show_verdict(LastingConsole(), verdict, redact)
    LastingConsole().out(f"Evidence: {inert(str(output))}", highlight=False)
    return code


@commands.command(cls=ManyValues)
@_config
@click.option(
    "--evidence", type=_PATH, multiple=True, required=True, metavar="DIR...", help="Outputs of run."
)
@click.option("--dist", type=_PATH, required=True, metavar="DIR", help="The files about to be uploaded.")
@click.option("--index-url", metavar="URL", help="The simple index that they are for.  [default: PyPI]")
@click.option("--offline", is_flag=True, help="Do not ask the index whether it would take them.")
@click.pass_obj
def gate(
    redact: Redactor,
    config: Path,
    evidence: tuple[Path, ...],
    dist: Path,
    index_url: str | None,
    offline: bool,
) -> int:
    """Pass only if every case passed, with exactly the files in --dist."""
    from acceptance.planning.config_file import load_config
    from acceptance.release import gate as release
    from acceptance.reporting.terminal import show_verdict

    if index_url and offline:
        raise UsageError("--index-url and --offline exclude each other.", "Give one of them.")
    redact.learn(index_url)
    verdict = release.gate(load_config(config), evidence, dist, index_url=index_url, offline=offline)
    show_verdict(LastingConsole(), verdict, redact)
    return EXIT_CODES[verdict.status]


@commands.command()
@click.option("--output", type=_PATH, default="acceptance-demo", show_default=True, help="A new folder.")
@click.pass_context
def demo(context: click.Context, output: Path) -> int:
    """Run and gate the released llamafactory wheel, on two CPU ranks."""
    from acceptance.pipeline.demo import set_up_demo

    config, dist, evidence = set_up_demo(output, context.obj)
    click.echo(inert(f"$ train-acceptance run --config {config} --wheel {dist} --output {evidence}"))
    if code := context.invoke(
        run, config=config, wheel=(str(dist),), from_index=(), case=(), output=evidence
    ):
        return int(code)
    click.echo(
        inert(f"$ train-acceptance gate --config {config} --evidence {evidence} --dist {dist} --offline")
    )
    return int(
        context.invoke(gate, config=config, evidence=(evidence,), dist=dist, index_url=None, offline=True)
    )


@commands.command()
@click.argument(
    "document", type=click.Choice(["config", "run", "launch", "rank", "verdict"]), default="config"
)
def schema(document: str) -> int:
    """Print a document's JSON Schema."""
    from acceptance.contracts.schemas import schema_text

    click.echo(schema_text(document), nl=False)
    return 0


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
