"""The commands that test a candidate. Each imports what it needs, so that --help is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acceptance.cli import options, release
from acceptance.cli.options import PATH, ManyValues
from acceptance.errors import EXIT_CODES
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

if TYPE_CHECKING:
    from collections.abc import Callable

    from acceptance.contracts.verdict import Verdict
    from acceptance.pipeline.request import Request


def request_of(
    redact: Redactor,
    *,
    config: Path | None,
    quick_start: dict[str, Any],
    case: tuple[str, ...],
    lock: str | None = None,
    compare_with: tuple[Path, ...] = (),
    **settings: Any,
) -> "Request":
    """`settings` are the rest of a Request."""
    from acceptance.pipeline.locking import parse_lock
    from acceptance.pipeline.request import Request
    from acceptance.planning.config_file import choose_config
    from acceptance.planning.host_file import load_host
    from acceptance.storage import read_runs

    loaded = choose_config(config, **quick_start)
    redact.learn({"config": loaded.config.model_dump(mode="json"), "index": settings["index_url"]})
    return Request(
        config=loaded,
        host=load_host(),
        cases=loaded.narrow(case, quick_start["model"]),
        lock=parse_lock(lock) if lock else None,
        earlier=[evidence.run for evidence in read_runs(compare_with, "--compare-with")],
        **settings,
    )


def carry_out_run(
    redact: Redactor,
    *,
    on_start: "Callable[[str, tuple[str, ...]], None]" = lambda _run, _cases: None,
    **given: Any,
) -> tuple["Verdict", int]:
    """`given` is for `request_of`."""
    from acceptance.pipeline.run import Run
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress
    from acceptance.reporting.terminal import show_verdict

    request = request_of(redact, **given)
    with Progress(LastingConsole(stderr=True)) as progress:
        prepared = Run(request, redact, progress)
        on_start(prepared.run_id, tuple(request.config.select(request.cases)))
        verdict, code = prepared.execute()
    show_verdict(LastingConsole(), verdict, redact)
    LastingConsole().out(inert(f"Evidence: {request.output}"), highlight=False)
    return verdict, code


@click.command(cls=ManyValues)
@options.config
@options.candidates
@options.cases
@click.option("--output", type=PATH, default="acceptance-output", show_default=True, help="For the evidence.")
@click.option("--offline", is_flag=True, help="Use cached packages and models only.")
@click.option("--keep-checkpoints", is_flag=True, help="Keep what the trainer saved, in the output.")
@options.executor
@options.gpu_wait
@click.option("--fail-fast", is_flag=True, help="Stop the other cases once one is rejected.")
@click.option("--resume", is_flag=True, help="Keep the cases that an unfinished run in --output passed.")
@options.releases_index
@click.option("--lock", type=PATH, metavar="FILE", help="Install the versions that plan resolved.")
@click.option(
    "--compare-with",
    type=PATH,
    multiple=True,
    metavar="DIR...",
    help="Report packages that differ from this evidence.",
)
@options.quick_start
@click.pass_obj
def run(redact: Redactor, /, lock: Path | None, **given: Any) -> int:
    """Install the candidates, train with them, and judge every rank's evidence."""
    from acceptance.planning.yaml_file import MAX_BYTES, read_text

    text = (read_text(lock, "lock", MAX_BYTES) or "empty") if lock else None
    return carry_out_run(redact, quick_start=options.take_quick_start(given), lock=text, **given)[1]


@click.command()
@click.option("--output", type=PATH, default="acceptance-demo", show_default=True, help="A new folder.")
@click.pass_context
def demo(context: click.Context, output: Path) -> int:
    """Run and gate the released llamafactory wheel, on two CPU ranks."""
    from acceptance.pipeline.demo import set_up_demo

    config, dist, evidence = map(str, set_up_demo(output.absolute(), context.obj))
    for command, words in (
        (run, ["--config", config, "--wheel", dist, "--output", evidence]),
        (release.gate, ["--config", config, "--evidence", evidence, "--dist", dist, "--offline"]),
    ):
        click.echo(inert(f"$ train-acceptance {command.name} {' '.join(words)}"))
        with command.make_context(command.name, words, context) as inner:
            if code := command.invoke(inner):
                return int(code)
    return 0


@click.command(cls=ManyValues)
@click.option("--evidence", type=PATH, required=True, metavar="DIR", help="The output of one run.")
@click.option("--against", type=PATH, metavar="DIR", help="An earlier run's output, to compare with.")
@options.report_files
@click.option("--github", is_flag=True, help="Write the job summary and annotations.")
@click.pass_obj
def report(
    redact: Redactor, /, evidence: Path, against: Path | None, github: bool, **files: Path | None
) -> int:
    """Judge a run's evidence again, and render the verdict."""
    from acceptance.checks.judge import judge_run
    from acceptance.pipeline.comparison import compare
    from acceptance.reporting.github import tell_github
    from acceptance.storage import read_one_run

    facts = read_one_run(evidence)
    verdict = judge_run(facts)
    if against:
        verdict.notes += compare(facts, read_one_run(against, "--against"))
    release.present(verdict, [facts], redact, **files)
    if github:
        tell_github(verdict, click.echo)
    return EXIT_CODES[verdict.status]
