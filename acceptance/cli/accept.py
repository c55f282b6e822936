"""The commands that test a release. Each imports what it needs, so that --help is quick."""

from pathlib import Path

import click

from acceptance.cli.options import PATH, Duration, ManyValues, config_option
from acceptance.errors import EXIT_CODES, UsageError
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert


@click.command(cls=ManyValues)
@config_option
@click.option("--wheel", multiple=True, metavar="PATH|DIR|GLOB...", help="Candidate wheels and sdists.")
@click.option("--from-index", multiple=True, metavar="NAME==VERSION...", help="Released versions instead.")
@click.option("--case", multiple=True, metavar="NAME...", help="Run only these cases.")
@click.option("--output", type=PATH, default="acceptance-output", show_default=True, help="For the evidence.")
@click.option("--offline", is_flag=True, help="Use cached packages and models only.")
@click.option("--keep-checkpoints", is_flag=True, help="Keep what the trainer saved, in the output.")
@click.option("--gpu-wait", type=Duration(), default="2h", show_default=True, help="For each lease.")
@click.option("--fail-fast", is_flag=True, help="Stop the other cases once one is rejected.")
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
    gpu_wait: float,
    fail_fast: bool,
) -> int:
    """Install the candidates, train with them, and judge every rank's evidence."""
    from acceptance.pipeline.request import Request
    from acceptance.pipeline.run import Run
    from acceptance.planning.config_file import load_config
    from acceptance.planning.host_file import load_host
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress
    from acceptance.reporting.terminal import show_verdict

    if bool(wheel) == bool(from_index):
        raise UsageError(
            "Name the candidates with either --wheel or --from-index.", "For example: --wheel dist"
        )
    loaded = load_config(config)
    redact.learn(loaded.config.model_dump(mode="json"))
    request = Request(
        loaded, load_host(), wheel, from_index, case, output, offline, keep_checkpoints, gpu_wait, fail_fast
    )
    with Progress(LastingConsole(stderr=True)) as progress:
        verdict, code = Run(request, redact, progress).execute()
    show_verdict(LastingConsole(), verdict, redact)
    LastingConsole().out(f"Evidence: {inert(str(output))}", highlight=False)
    return code


@click.command(cls=ManyValues)
@config_option
@click.option("--evidence", type=PATH, multiple=True, required=True, metavar="DIR...", help="Outputs of run.")
@click.option("--dist", type=PATH, required=True, metavar="DIR", help="The files about to be uploaded.")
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
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.terminal import show_verdict

    if index_url and offline:
        raise UsageError("--index-url and --offline exclude each other.", "Give one of them.")
    redact.learn(index_url)
    verdict = release.gate(load_config(config), evidence, dist, index_url=index_url, offline=offline)
    show_verdict(LastingConsole(), verdict, redact)
    return EXIT_CODES[verdict.status]


@click.command()
@click.option("--output", type=PATH, default="acceptance-demo", show_default=True, help="A new folder.")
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


@click.command()
@click.argument(
    "document", type=click.Choice(["config", "host", "run", "launch", "rank", "verdict"]), default="config"
)
def schema(document: str) -> int:
    """Print a document's JSON Schema."""
    from acceptance.contracts.schemas import schema_text

    click.echo(schema_text(document), nl=False)
    return 0
