"""Indexes, and proxies before them, that answer with something else than they should."""

import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from acceptance import network
from acceptance.storage import sha256_of
from benchmarks.stacks.wheels import small_wheel
from tests.index_server import serving
from tests.test_gate import assert_refused, gate, wheel  # noqa: F401
from tests.test_verify import verify  # noqa: F401

# ruff: noqa: F811

JSON = "application/vnd.pypi.simple.v1+json"
LOGIN = b'<html><form action="/login?next=/simple/offload-trainer/"><input name="user"></form></html>'


@contextmanager
def answering(answer):
    """`answer` gets the path, and gives the content type and the body's pieces."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, pieces = answer(self.path)
            with suppress(OSError):
                self.send_response(200)
                self.send_header("Content-Type", kind)
                self.end_headers()
                for piece in pieces:
                    self.wfile.write(piece)

        def log_message(self, *_args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("text/html", LOGIN, "such as one to log in"),
        ("text/html", b"<h1>Please sign in</h1>", "such as one to log in"),
        ("text/html", b'<a href="/sso">Continue</a>', "such as one to log in"),
        (JSON, b"[" * 100_000, "nested too deeply"),
        (JSON, b'{"error": "no"}', "could not be asked"),
    ],
    ids=["form", "text", "link", "nested", "other"],
)
def test_a_page_that_is_no_indexs_is_inconclusive(gate, verify, kind, body, cause):
    with answering(lambda _path: (kind, [body])) as address:
        for result in (gate(index=address), verify(address)):
            assert (result.code, cause in result.text) == (3, True), result.text


@pytest.mark.parametrize("body", [b"<html><body></body></html>", b"<h1>Links for offload_trainer</h1>"])
def test_an_empty_page_is_a_project_with_no_files(gate, body):
    with answering(lambda _path: ("text/html", [body])) as address:
        assert gate(index=address).code == 0


@pytest.mark.parametrize("piece", [b"", b" "], ids=["silent", "trickling"])
def test_an_answer_that_never_ends_is_given_up(gate, verify, monkeypatch, piece):
    monkeypatch.setattr(network, "SECONDS", 0.3)
    over = threading.Event()

    def pieces():
        while not over.is_set():
            time.sleep(0.02)
            yield piece

    with answering(lambda _path: (JSON, pieces())) as address:
        results = [gate(index=address), verify(address, "1s")]
        over.set()
    assert [result.code for result in results] == [3, 3]


@pytest.mark.parametrize(("piece", "stalls"), [(1, True), (2**16, False)], ids=["trickling", "steady"])
def test_a_large_download_gets_more_time_only_while_it_advances(tmp_path, monkeypatch, piece, stalls):
    monkeypatch.setattr(network, "SECONDS", 1)

    def pieces():
        for _ in range(75):
            time.sleep(0.02)
            yield b"x" * piece

    with answering(lambda _path: ("application/zip", pieces())) as address:
        reply = network.session().get(f"http://{address}/file", stream=True)
        with pytest.raises(OSError, match="stalled") if stalls else nullcontext():
            network.save(reply, tmp_path / "file", 10**9)
    assert stalls or (tmp_path / "file").stat().st_size == 75 * piece


def test_an_upload_time_with_no_zone_is_read(gate, release):
    other = small_wheel(release / "index", "offload_trainer", {}, tag="py2-none-any")
    with serving([other], uploaded="2001-01-01T00:00:00") as address:
        assert_refused(gate(index=address), "more than 14 days old")


@pytest.mark.parametrize("listed", [True, False], ids=["hash", "no hash"])
@pytest.mark.parametrize(
    ("download", "cause"),
    [
        (lambda _whole: LOGIN, "such as one to log in"),
        (lambda whole: whole[:-50], "broke off"),
        (lambda _whole: b"", "broke off"),
    ],
    ids=["login", "cut", "empty"],
)
def test_a_download_that_is_not_the_file_blames_no_release(gate, verify, release, listed, download, cause):
    file = wheel(release)
    page = f'<a href="/files/{file.name}{f"#sha256={sha256_of(file)}" * listed}">{file.name}</a>'.encode()

    def answer(path):
        return "text/html", [download(file.read_bytes()) if path.startswith("/files") else page]

    with answering(answer) as address:
        result = verify(address)
        assert (result.code, cause in result.text, "Yank" in result.text) == (3, True, False)
        assert gate(index=address).code == (0 if listed else 3)


def test_offline_says_that_the_index_was_not_asked(gate):
    result = gate(options=["--markdown", "summary.md"])
    assert "The index was not asked" in result.text
    assert "that the index would refuse" not in Path("summary.md").read_text()
