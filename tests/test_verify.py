"""`verify`, on the evidence of a real run and an index on loopback."""

import pytest

from acceptance.release import verify as module
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import edit
from tests.index_server import closed_address, serving
from tests.test_gate import for_windows, seal

PASSWORD = "s3cret-pass"


@pytest.fixture
def wheel(release):
    return next((release / "dist").iterdir())


@pytest.fixture
def verify(cli, release):
    def call(address, wait="0"):
        result = cli(
            "verify",
            "--evidence",
            "out",
            "--index-url",
            f"http://me:{PASSWORD}@{address}/simple",
            "--wait",
            wait,
        )
        assert PASSWORD not in result.text
        return result

    return call


def test_the_tested_bytes_are_served(verify, wheel, tmp_path):
    earlier = small_wheel(tmp_path, "offload_trainer", {}, version="0.9")
    with serving([wheel, earlier], password=PASSWORD, outages=1) as address:
        assert verify(address).code == 0


def test_a_file_that_the_gate_never_saw(verify, wheel, tmp_path):
    stray = small_wheel(tmp_path, "offload_trainer", {}, tag="py2-none-any")
    with serving([wheel, stray]) as address:
        result = verify(address, "15m")
    assert (result.code, f"also has {stray.name}" in result.text) == (1, True), result.text


def test_an_untested_file_that_was_never_uploaded(cli, verify, wheel, release):
    seal(untested := for_windows(release))
    with serving([wheel, untested]) as address:
        assert verify(address).code == 0
    with serving([wheel]) as address:
        result = verify(address)
        assert (result.code, f"does not list {untested.name}" in result.text) == (3, True)
        untested.unlink()
        words = ["--evidence", "out", "--dist", "dist", "--index-url", f"http://{address}/simple"]
        assert cli("verify", *words).code == 0


def test_credentials_reach_an_absolute_link_to_the_same_host(verify, wheel):
    with serving(
        [wheel], password=PASSWORD, tamper=lambda e, _html: e | {"url": f"http://{address}{e['url']}"}
    ) as address:
        assert verify(address).code == 0


def test_a_release_that_passed_by_a_waiver_at_the_gate(verify, wheel):
    for case in ("offload", "offload-clipped"):
        edit(f"out/cases/{case}/train/rank-1.json", lambda facts: facts["replay"][0].update(grad_error=0.9))
    with serving([wheel]) as address:
        assert verify(address).code == 0


def test_it_backs_off_until_both_forms_of_the_page_list_the_file(verify, wheel, monkeypatch):
    pauses = []
    monkeypatch.setattr(module, "sleep", pauses.append)
    with serving(
        [wheel], tamper=lambda entry, html: entry if len(pauses) >= (8 if html else 2) else None
    ) as address:
        assert verify(address, "15m").code == 0
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize("form", [False, True], ids=["json", "html"])
@pytest.mark.parametrize(
    ("change", "message"),
    [({"yanked": True}, "is yanked"), ({"hashes": {"sha256": "0" * 64}}, "lists other bytes")],
)
def test_a_page_that_is_wrong_fails_at_once(verify, wheel, form, change, message):
    with serving([wheel], tamper=lambda entry, html: entry | change if html == form else entry) as address:
        result = verify(address, "15m")
    assert (result.code, message in result.text) == (1, True)


def test_the_download_counts_whatever_the_page_says(verify, wheel, tmp_path):
    other = small_wheel(tmp_path / "other", "offload_trainer", {})
    with serving([other], tamper=lambda entry, _html: entry | {"hashes": {}}) as address:
        result = verify(address)
    assert (result.code, "serves other bytes" in result.text) == (1, True)


def test_a_file_that_never_appears_and_an_index_out_of_reach_are_inconclusive(verify):
    with serving() as address:
        result = verify(address, "0.1")
    assert (result.code, "does not list" in result.text) == (3, True)
    assert verify(closed_address()).code == 3


def test_evidence_of_no_release_is_bad_usage(verify):
    edit("out/run.json", lambda run: run.update(source="index"))
    assert verify(closed_address()).code == 2
