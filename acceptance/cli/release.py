"""The commands before and after an upload."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acceptance.cli import options
from acceptance.cli.options import PATH, Duration, ManyValues
from acceptance.errors import EXIT_CODES, UsageError
from acceptance.redaction import Redactor
from acceptance.reporting.text import inert

if TYPE_CHECKING:
    from acceptance.contracts.evidence import Evidence
    from acceptance.contracts.verdict import Verdict
    from acceptance.release.attempts import EarlierAttempts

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


def _ensure_consistent(
    config: Path | None, model: str | None, index_url: str | None, offline: bool, rehearsal: bool
) -> None:
    if index_url and offline:
        raise UsageError("--index-url and --offline exclude each other.", "Give one of them.")
    if config and model and not rehearsal:
        raise UsageError(
            "The gate needs every case of the config, so it cannot take a model too.",
            "Give one of them, or add --rehearsal.",
        )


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
    rehearsal: bool,
    earlier: "EarlierAttempts | None" = None,
    **files: Path | None,
) -> tuple["Verdict", dict[str, object]]:
    """With what a later step needs to know of the staged files."""
    from acceptance.planning.config_file import choose_config
    from acceptance.planning.workflow import current_origin, current_tag
    from acceptance.release import gate as release
    from acceptance.release.staging import Stage
    from acceptance.release.statement import as_statement
    from acceptance.storage import write_atomically

    model = quick_start["model"]
    _ensure_consistent(config, model, index_url, offline, rehearsal)
    redact.learn(index_url, "index")
    loaded = choose_config(config, **quick_start)
    staging = Stage(stage) if stage and not rehearsal else None
    origin = current_origin()
    index = None
    if not offline:
        from acceptance.release.index import Index

        index = Index(index_url)
    only = loaded.narrow((), model)
    decision = release.gate(loaded, evidence, dist, index, origin, earlier, tag=current_tag(), only=only)
    if rehearsal:
        scope = f" It covers the case(s) {', '.join(only)} alone." if only else ""
        decision.verdict.notes.insert(0, f"This is a rehearsal, and allows no upload.{scope}")
    verdict = present(decision.verdict, decision.runs, redact, **files)
    outputs: dict[str, object] = {"projects": "[]", "pending": 0} if rehearsal else {}
    if staging and verdict.status == "passed":
        projects = staging.fill(decision.pending)
        click.echo(inert(f"Staged {len(decision.pending)} file(s) in {staging.everything}."))
        outputs = {"staged": staging.everything, "staged-by-project": staging.by_project}
        outputs |= {"projects": json.dumps(projects), "pending": len(decision.pending)}
    if statement and not rehearsal:
        write_atomically(statement, as_statement(verdict, loaded, origin))
        outputs["statement"] = statement
    return verdict, outputs


@click.command(cls=ManyValues)
@options.config
@_evidence
@click.option("--dist", type=PATH, required=True, metavar="DIR", help="The files about to be uploaded.")
@_index_url
@click.option("--offline", is_flag=True, help="Do not ask the index whether it would take them.")
@click.option("--stage", type=PATH, metavar="DIR", help="On a pass, copy what is to be uploaded to DIR/all.")
@click.option("--statement", type=PATH, metavar="FILE", help="Write an in-toto test result.")
@click.option(
    "--rehearsal", is_flag=True, help="Stage and state nothing. --model may then narrow the config."
)
@options.report_files
@options.quick_start
@click.pass_obj
def gate(redact: Redactor, /, **given: Any) -> int:
    """Pass only if every case passed, with exactly the files in --dist."""
    return EXIT_CODES[carry_out_gate(redact, quick_start=options.take_quick_start(given), **given)[0].status]


def carry_out_verify(
    redact: Redactor, evidence: tuple[Path, ...], dist: Path | None, index_url: str | None, wait: float
) -> "Verdict":
    from acceptance.release import verify as release
    from acceptance.release.dist import read_dist
    from acceptance.release.index import Index
    from acceptance.reporting.console import LastingConsole
    from acceptance.reporting.progress import Progress
    from acceptance.storage import read_runs

    redact.learn(index_url, "index")
    runs = read_runs(evidence)
    released = read_dist(dist) if dist else None
    with Progress(LastingConsole(stderr=True)) as progress:
        verdict = release.verify(
            runs, released, Index(index_url), wait, lambda why: progress.stage("verify", redact(why))
        )
    return present(verdict, runs, redact)


@click.command(cls=ManyValues)
@_evidence
@click.option("--dist", type=PATH, metavar="DIR", help="What the gate was given, if not all that run was.")
@_index_url
@click.option("--wait", type=Duration(), default="15m", show_default=True, help="For the files to appear.")
@click.pass_obj
def verify(redact: Redactor, /, **given: Any) -> int:
    """After the upload: check that the index serves the tested bytes."""
    return EXIT_CODES[carry_out_verify(redact, **given).status]
