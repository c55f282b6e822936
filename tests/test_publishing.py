"""What PyPI and GitHub do that a local upload does not show."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from acceptance.checks.wheels import unpublishable
from acceptance.contracts.config import Publish
from acceptance.environment.archives import read_archive, refusals_of
from acceptance.reporting.github import REJECTION_MARK
from acceptance.storage import sha256_of
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import plant, replace, small_wheel
from tests.index_server import serving
from tests.test_actions import step  # noqa: F401
from tests.test_gate import assert_refused, gate, publish, seal, wheel  # noqa: F401
from tests.test_rejections import rebuilt

# ruff: noqa: F811


def with_metadata(folder, lines, version="2.4"):
    made = small_wheel(
        folder, "lib", {"lib.py": "", "lib-1.0.dist-info/licenses/LICENSE": "x"}, metadata=lines
    )
    return plant(made, {"METADATA": replace("Version: 2.1", f"Version: {version}")}, folder / "dist")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("\nTitle\n===\n`broken\n", "does not render as reStructuredText (line"),
        ("Description-Content-Type: text/x-rst\n\n.. nothing::\n", "does not render"),
        ("Description-Content-Type: text/html\n", "text/html"),
        ("Classifier: Topic :: Cooking\n", "unknown classifier"),
        ("Classifier: Private :: Do Not Upload\n", "private classifier"),
        ("Classifier: Natural Language :: Ukranian\n", "deprecated classifier"),
        ("License-Expression: Apache 2\n", "license-expression"),
        ("License-Expression: MIT\nLicense: MIT\n", "both License and"),
        ("License-File: COPYING\n", "lacks its License-File 'COPYING'"),
        (f"Summary: {'x' * 513}\n", "summary of more than 512"),
        ("Summary: one\n two\n", "single line"),
        ("Summary: one\nSummary: two\n", "repeated"),
        ("Author-email: A <nobody@>\nMaintainer-email: nobody\n", "invalid email"),
        ("Home-page: www.example.org\n", "no http or https URL"),
        (f"Project-URL: {'x' * 33}, https://example.org\n", "1 to 32 characters"),
        ("Project-URL: Docs, docs/index.md\n", "no http or https URL"),
        ("Provides-Dist: a b c\n", "no requirement"),
        ("Dynamic: Version\n", "dynamic"),
    ],
    ids=lambda text: text[:24],
)
def test_each_kind_of_metadata_that_pypi_refuses(tmp_path, lines, message):
    file = read_archive(path := with_metadata(tmp_path, lines)).candidate
    assert (file.problems, refusals_of(path)) == ([], file.refusals)
    assert message in " ".join(unpublishable([file], Publish()))
    assert unpublishable([file], Publish.model_validate({"allow-any-metadata": True})) == []


@pytest.mark.parametrize(
    ("version", "lines"),
    [
        ("2.4", "License-Expression: MIT OR Apache-2.0\nLicense-File: LICENSE\nDynamic: license-file\n"),
        ("2.1", "License-File: COPYING\nHome-page: UNKNOWN\nAuthor-email: \nLicense: Apache 2\n"),
        ("2.0", "Author-email: A <a@acme.org>, B <b@acme.org>\n\nTitle\n=====\n\nText.\n"),
        ("2.1", "Description-Content-Type: text/markdown; charset=UTF-8\n\n`broken\n"),
    ],
)
def test_what_build_tools_write_is_taken(tmp_path, version, lines):
    assert refusals_of(with_metadata(tmp_path, lines, version)) == []


def test_the_gate_reads_it_from_the_files_whatever_the_evidence_says(gate, release):
    extra = small_wheel(release / "dist", "lib", {"lib.py": ""}, metadata="Classifier: Private :: No\n")
    seal(extra, refusals=[])
    publish(release, untested=["lib-*"])
    assert_refused(gate(), "has the private classifier")


def test_an_archived_project_takes_no_upload(gate, release, tmp_path):
    earlier = small_wheel(tmp_path / "old", "offload_trainer", {}, version="0.9")
    with serving([earlier], marker="archived") as address:
        assert_refused(gate(index=address), "is archived there")
    with serving([earlier], marker="deprecated") as address:
        assert gate(index=address).code == 0


def test_a_short_outage_is_waited_out_and_a_wrong_url_is_no_new_project(cli, gate, release):
    with serving(outages=2) as address:
        result = gate(index=address)
        assert (result.code, "offload-trainer is new to the index" in result.text) == (0, True)
        result = cli("gate", "--evidence", "out", "--dist", "dist", "--index-url", f"http://{address}/wrong/")
    assert (result.code, "its URL may be wrong" in result.text) == (3, True)


def test_a_changed_config_in_a_model_folder_needs_a_new_run(cli, recorded, tmp_path):
    shutil.copytree(recorded / "faults/kt-int4-scales-swapped", tmp_path, dirs_exist_ok=True)
    words = ("gate", "--evidence", "out", "--dist", ".", "--offline")
    assert "config.json than" not in cli(*words).text
    Path("int4").mkdir(exist_ok=True)
    Path("int4/config.json").write_text("{}")
    assert "int4/config.json than is there now" in cli(*words).text


@pytest.fixture
def github(monkeypatch):
    """A stand-in for the API, in the second attempt of a run. It gives the first one's annotations."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            jobs = {"jobs": [{"conclusion": "failure", "check_run_url": f"{api}/check-runs/5"}]}
            pages = {
                "/repos/org/lib/actions/runs/7/attempts/1/jobs": jobs,
                "/check-runs/5/annotations": notes,
            }
            self.send_response(200 if self.headers["Authorization"] == "Bearer allowed" else 403)
            self.end_headers()
            self.wfile.write(json.dumps(pages[self.path.partition("?")[0]]).encode())

        def log_message(self, *_args):
            pass

    notes = [{"title": None, "message": "Process completed with exit code 1."}]
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        api = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "API_URL": api,
            "REPOSITORY": "org/lib",
            "RUN_ID": "7",
            "RUN_ATTEMPT": "2",
        }.items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        yield notes
        server.shutdown()


def test_a_rejection_outlives_the_artifacts_of_its_attempt(step, release, github):
    def gated(token, stage):
        return step("gate", evidence="out", offline="true", token=token, stage=stage)

    Path("other").mkdir()
    Path("other/lib-1.0-py3-none-any.whl").write_text("cut")
    mark = step("run", wheels="other").text.partition(f"::notice title={REJECTION_MARK}::")[2].splitlines()[0]
    github.append({"title": REJECTION_MARK, "message": mark})
    assert gated("allowed", "a").code == 0
    github[-1]["message"] = mark.replace(sha256_of(next(Path("other").iterdir())), sha256_of(wheel(release)))
    assert_refused(gated("allowed", "b"), "attempt 1 of this workflow run rejected wheels with these very")
    unasked = gated("lacks-permission", "c")
    assert (unasked.code, "'checks: read'" in unasked.text) == (3, True)


def test_it_outlives_a_new_build_too(step, release, github, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(release / "cache"))
    first = rebuilt(wheel(release), release / "first")
    assert sha256_of(first) != sha256_of(wheel(release))
    write_config(release / "first", {"requirements": ["absent"]}, {"a": {}})
    with serving() as address:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{address}/simple")
        text = step("run", wheels="first", config="first/acceptance.yml").text
    mark = text.partition(f"::notice title={REJECTION_MARK}::")[2].splitlines()[0]
    github.append({"title": REJECTION_MARK, "message": mark})
    assert_refused(step("gate", evidence="out", offline="true", token="allowed"), "with these very contents")
