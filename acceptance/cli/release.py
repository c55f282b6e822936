"""The commands before and after an upload."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acceptance.cli import options
from acceptance.cli.options import PATH, Duration, ManyValues
from acceptance.errors import EXIT_CODES, RunnerError, UsageError
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

if TYPE_CHECKING:
    from acceptance.contracts.evidence import Evidence
    from acceptance.contracts.verdict import Verdict

_evidence = click.option(
    "--evidence", type=PATH, multiple=True, required=True, metavar="DIR...", help="Outputs of run."
)
_index_url = click.option(
    "--index-url", metavar="URL", help="The simple index of the release.  [default: PyPI]"
)


def present(
    verdict: "Verdict",
    runs: list["Evidence"],
    redact: Redactor,
    html: Path | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
) -> "Verdict":
    """Shows it and writes the files that are asked for. Returns it with credentials masked."""
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.terminal import show_verdict
    from acceptance.storage import write_atomically

    for check in verdict.checks:  # An index's error quotes its URL.
        check.message = redact(check.message)
    show_verdict(LastingConsole(), verdict, redact)
    if html:
        from acceptance.reporting.html import as_html

        write_atomically(html, as_html(verdict, runs))
    if junit:
        from acceptance.reporting.junit import as_junit

        write_atomically(junit, as_junit(verdict))
    if markdown:
        from acceptance.reporting.summary import as_summary

        write_atomically(markdown, as_summary(verdict))
    return verdict


def carry_out_gate(
    redact: Redactor,
    *,
    config: Path | None,
    quick_start: dict[str, Any],
    evidence: tuple[Path, ...],
    dist: Path,
    index_url: str | None,
    offline: bool,
    stage: Path | None,
    statement: Path | None,
    token: str | None = None,
    **files: Path | None,
) -> tuple["Verdict", dict[str, object]]:
    """With what a later step needs to know of the staged files."""
    from acceptance.planning.config_file import choose_config
    from acceptance.planning.workflow import current_origin
    from acceptance.release import gate as release
    from acceptance.release.staging import Stage
    from acceptance.release.statement import as_statement
    from acceptance.storage import write_atomically

    if index_url and offline:
        raise UsageError("--index-url and --offline exclude each other.", "Give one of them.")
    if config and quick_start["model"]:
        raise UsageError(
            "The gate needs every case of the config, so it cannot take a model too.", "Give one of them."
        )
    redact.learn(index_url, "index")
    loaded, staging, origin = (
        choose_config(config, **quick_start),
        Stage(stage) if stage else None,
        current_origin(),
    )
    index = None
    if not offline:
        from acceptance.release.index import Index

        index = Index(index_url)
    rejections, notes = [], []
    if token:
        from acceptance.release.attempts import earlier_rejections

        try:
            rejections = earlier_rejections(token)
        except RunnerError as error:  # A workflow that lacks the permissions must keep working.
            notes = [redact(str(error))]
    decision = release.gate(loaded, evidence, dist, index, origin, rejections)
    decision.verdict.notes += notes
    verdict = present(decision.verdict, decision.runs, redact, **files)
    outputs: dict[str, object] = {}
    if staging and verdict.status == "passed":
        projects = staging.fill(decision.pending)
        click.echo(inert(f"Staged {len(decision.pending)} file(s) in {staging.everything}."))
        outputs = {"staged": staging.everything, "staged-by-project": staging.by_project}
        outputs |= {"projects": json.dumps(projects), "pending": len(decision.pending)}
    if statement:
        write_atomically(statement, as_statement(verdict, loaded, origin))
    return verdict, outputs


@click.command(cls=ManyValues)
@options.config
@_evidence
@click.option("--dist", type=PATH, required=True, metavar="DIR", help="The files about to be uploaded.")
@_index_url
@click.option("--offline", is_flag=True, help="Do not ask the index whether it would take them.")
@click.option("--stage", type=PATH, metavar="DIR", help="On a pass, copy what is to be uploaded to DIR/all.")
@click.option("--statement", type=PATH, metavar="FILE", help="Write an in-toto test result.")
@options.report_files
@options.quick_start
@click.pass_obj
def gate(redact: Redactor, /, **given: Any) -> int:
    """Pass only if every case passed, with exactly the files in --dist."""
    return EXIT_CODES[carry_out_gate(redact, quick_start=options.take_quick_start(given), **given)[0].status]


def carry_out_verify(
    redact: Redactor, evidence: tuple[Path, ...], index_url: str | None, wait: float
) -> "Verdict":
    from acceptance.release import verify as release
    from acceptance.release.index import Index
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress
    from acceptance.storage import read_runs

    redact.learn(index_url, "index")
    runs = read_runs(evidence)
    with Progress(LastingConsole(stderr=True)) as progress:
        verdict = release.verify(
            runs, Index(index_url), wait, lambda why: progress.stage("verify", redact(why))
        )
    return present(verdict, runs, redact)


@click.command(cls=ManyValues)
@_evidence
@_index_url
@click.option("--wait", type=Duration(), default="15m", show_default=True, help="For the files to appear.")
@click.pass_obj
def verify(redact: Redactor, /, **given: Any) -> int:
    """After the upload: check that the index serves the tested bytes."""
    return EXIT_CODES[carry_out_verify(redact, **given).status]
