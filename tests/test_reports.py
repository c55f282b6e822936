"""The renderings of a verdict, from the evidence of real runs."""

import re
import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from acceptance.checks.judge import judge_run
from acceptance.contracts.verdict import CaseVerdict, CheckResult, Verdict
from acceptance.reporting.github import annotations, set_outputs
from acceptance.reporting.html import as_html
from acceptance.reporting.junit import as_junit
from acceptance.reporting.summary import as_summary
from acceptance.storage import read_evidence
from benchmarks.faults.catalog import FAULTS
from tests.conftest import need

HOSTILE = (
    "</pre></td><script>document.title='run'</script><img src=http://127.0.0.1:9/x> "
    "[a](http://b) @team | `c`\n"
    "```\n# title\n::error::forged\r::stop-commands::x ##[error]old %0A \x1b[31m\x00 \uffff "
    "]]> $x$ www.example.org"
)
PIECES = st.lists(
    st.sampled_from([*HOSTILE.split(" "), " ", "\n", "*", "_", "\\", "~~", "&lt;", "<!--", "!"])
).map("".join)


def verdict_saying(text, *, cases=1):
    check = CheckResult(
        id="job.exit", status="failed", message=text, observed=text, log_tail=text.split("\n")
    )
    own = [
        CaseVerdict(name=f"case-{at}", status="rejected", checks=[check] * 3, rerun=text)
        for at in range(cases)
    ]
    files = [{"filename": text, "sha256": "0" * 64}]
    return Verdict(
        format=1,
        status="rejected",
        run_ids=[],
        trouble=text,
        candidates=files,
        notes=[text],
        checks=[],
        cases=own,
    )


def tags_in(markdown):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    return [tag for tag in re.findall(r"<([a-z][a-z0-9]*)", html) if tag not in ("pre", "code")], html


@given(PIECES)
def test_text_adds_no_markup_to_the_summary(text):
    tags, html = tags_in(as_summary(verdict_saying(f"x{text}x")))
    assert tags == tags_in(as_summary(verdict_saying("plain")))[0]
    assert not re.search(r"@team|http://|www\.", re.sub(r"(?s)<pre>.*?</pre>", "", html))


@given(PIECES)
def test_text_issues_no_workflow_command(text):
    lines = "\n".join(annotations(verdict_saying(text))).splitlines()
    assert all(re.match(r"::(error|notice) title=[^:,]+::", line) and "##[" not in line for line in lines)
    assert sum(line.startswith("::notice") for line in lines) == 1


@given(st.text() | PIECES)
def test_junit_stays_well_formed(text):
    root = ElementTree.fromstring(as_junit(verdict_saying(text)).encode())
    assert [element.tag for element in root.iter("failure")] == ["failure"] * 3


def test_the_summary_fits_and_puts_failures_first():
    verdict = verdict_saying("é|" * 2000, cases=300)
    verdict.cases[0] = CaseVerdict(name="fine", status="passed", checks=[])
    summary = as_summary(verdict)
    assert len(summary.encode()) < 2**20
    assert summary.split("\n\n")[1].startswith("- **job.exit in case-1:**")
    assert "does not fit" in summary.splitlines()[-1]


def test_every_failed_case_gets_an_annotation_before_any_gets_two():
    errors = [line for line in annotations(verdict_saying("x", cases=8)) if line.startswith("::error")]
    assert (len(errors), len(set(errors[:8]))) == (10, 8)


def test_an_output_cannot_set_another(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "output"))
    set_outputs({"evidence": "x\nEOF\nstatus=passed"})
    assert re.fullmatch(r"evidence<<(\w{32})\nx\nEOF\nstatus=passed\n\1\n", (tmp_path / "output").read_text())


def test_report_renders_a_real_failure(cli, recorded, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    out = recorded / "faults/nan-on-rank-1/out"
    result = cli(
        "report", "--evidence", out, "--junit", "j.xml", "--markdown", "m.md", "--html", "p.html", "--github"
    )
    assert (result.code, "::error title=loss.finite in smoke%2C rank 1::" in result.text) == (1, True)
    assert (tmp_path / "summary").read_text() == (tmp_path / "m.md").read_text()
    root = ElementTree.parse(tmp_path / "j.xml").getroot()
    assert (
        "observed: nan" in root.find("testsuite[@name='standard']/testcase[@name='loss.finite']/failure").text
    )
    assert int(root.get("failures")) == len(list(root.iter("failure")))
    assert cli("report", "--evidence", recorded / "faults").code == 2


def test_every_recorded_run_has_a_page(recorded):
    for out in recorded.glob("*/*/out"):
        verdict = judge_run(evidence := read_evidence(out))
        assert not re.search(r'="[^"]*\b(nan|inf)\b', as_html(verdict, [evidence])), out


@pytest.fixture(scope="module")
def show():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("google-chrome") or need("chromium") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        @contextmanager
        def page_of(html, width=1100):
            page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
            page.route("**/*", lambda route: (requests.append(route.request.url), route.abort()))
            page.set_content(html)
            yield page
            assert requests == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width

        yield page_of
        browser.close()


def page_for(out):
    evidence = read_evidence(out)
    return as_html(judge_run(evidence), [evidence])


@pytest.mark.xdist_group("browser")
@pytest.mark.parametrize("width", [1100, 400])
def test_the_page_of_a_pass(show, recorded, width):
    with show(page_for(recorded / "healthy/offload/out"), width) as page:
        assert page.inner_text("h1").startswith("PASSED: 2 of 2")
        case = page.locator(".case").first
        lines = {
            figure.locator("figcaption").inner_text(): figure.locator(".legend span").all_inner_texts()
            for figure in case.locator("figure").all()
        }
        assert lines["Loss per rank"] == ["rank 0", "rank 1"]
        assert len(lines["Gradient norm per layer"]) >= 2
        assert lines["Resumed loss"] == ["uninterrupted", "resume-1", "resume-2"]
        assert all(line.bounding_box()["width"] > 200 for line in case.locator("polyline").all())
        bars = [
            page.locator(f".track .{name}").first.bounding_box()["x"]
            for name in ("install", "import", "train")
        ]
        assert bars == sorted(set(bars))


@pytest.mark.xdist_group("browser")
def test_the_page_of_a_failure(show, recorded):
    with show(page_for(recorded / "faults/nan-on-rank-1/out")) as page:
        assert page.locator(".failure b").first.inner_text() == "loss.finite in smoke, rank 1"
        assert "rank 1 (not finite)" in page.locator(".case .legend").first.inner_text()


@pytest.mark.xdist_group("browser")
def test_text_stays_text_on_the_page(show):
    with show(as_html(verdict_saying(HOSTILE), [])) as page:
        assert (page.title(), page.locator("script, img, a").count()) == ("train-acceptance: rejected", 0)
        assert "<script>document.title='run'</script>" in page.locator(".failure p").first.inner_text()


@pytest.mark.parametrize(
    "fault",
    [
        "backbone-trains-along",
        "gradients-never-averaged",
        "packing-drops-the-prompt-mask",
        "one-weight-not-loaded",
        "every-third-update-dropped",
        "last-layer-skipped",
        "nan-on-rank-1",
        "dependency-left-to-the-recipe",
    ],
)
def test_each_report_opens_with_the_planted_cause_and_its_command(cli, recorded, tmp_path, fault):
    out = recorded / "faults" / fault / "out"
    first, second, *_ = cli(
        "report", "--evidence", out, "--markdown", "m.md", "--html", "p.html"
    ).text.splitlines()
    assert first.startswith(f"Start with {FAULTS[fault].check} in ")
    assert second.startswith("Reproduce it: train-acceptance run ")
    assert (tmp_path / "m.md").read_text().split("\n\n")[1].startswith(f"- **{FAULTS[fault].check} in ")
    assert f"Start with {FAULTS[fault].check} in " in (tmp_path / "p.html").read_text()


def test_the_terminal_names_what_did_not_run_and_whose_log_it_shows(cli, recorded):
    out = recorded / "faults/illegal-instruction/out"
    text, verdict = cli("report", "--evidence", out).text, judge_run(read_evidence(out))
    skipped = [check for _, checks in verdict.groups for check in checks if check.status == "not-run"]
    lines = [line for line in text.splitlines() if line.startswith("NOT RUN")]
    assert len(skipped) > 3
    assert all(any(check.id in line and check.message in line for line in lines) for check in skipped)
    assert "does not apply" not in text
    assert re.search(r"The end of the log of rank \d in the train phase:", text)


def test_no_terminal_escape_reaches_the_page():
    page = as_html(verdict_saying("\x1b[31mred\x1b[0m \x1b]8;;http://x\x07link \x9b"), [])
    assert ("red link" in page, re.search("[\x1b\x07\x9b]", page)) == (True, None)


@pytest.mark.parametrize("fault", ["resume-forgets-the-optimizer", "resume-restarts-the-epoch"])
def test_no_digest_is_shown_as_a_limit_and_both_axes_have_names(recorded, fault):
    page = page_for(recorded / "faults" / fault / "out")
    assert not re.search(r"limit: [0-9a-f]{8}", page)
    assert page.count(">optimizer step<") == page.count("rotate(-90)") == page.count("<svg") > 0
