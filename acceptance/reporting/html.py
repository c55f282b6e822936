"""A verdict as one page that needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from acceptance.contracts.evidence import Evidence
from acceptance.contracts.verdict import Verdict
from acceptance.reporting import charts, scope, wording
from acceptance.reporting.text import printable


def _shown(value: object) -> object:
    """What a macro has rendered is a subclass of str, and its parts have been here already."""
    return printable(value) if type(value) is str else value


def as_html(verdict: Verdict, runs: Sequence[Evidence]) -> str:
    """Where several runs have a case, the charts are the latest one's."""
    in_order = sorted(runs, key=lambda evidence: evidence.run.started)
    phases = {case: own for evidence in in_order for case, own in evidence.cases.items() if own}
    bars, seconds = charts.timeline(runs)
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        verdict=verdict,
        runs=[evidence.run for evidence in in_order],
        charts={
            case.name: charts.case_charts(phases.get(case.name, {}), case.comparisons)
            for case in verdict.cases
        },
        scopes=scope.of_a_pass(verdict),
        bars=bars,
        seconds=seconds,
        plot=charts,
        wording=wording,
    )
