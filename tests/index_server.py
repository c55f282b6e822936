"""A package index on loopback."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _anchor(entry):
    fragment = "".join(f"#{name}={digest}" for name, digest in entry["hashes"].items())
    yanked = ' data-yanked=""' * bool(entry.get("yanked"))
    return f'<a href="{entry["url"]}{fragment}"{yanked}>{entry["filename"]}</a>'


@contextmanager
def serving(
    wheels=(),
    *,
    password=None,
    status=200,
    uploaded="2001-01-01T00:00:00Z",
    tamper=lambda entry, html: entry,
    marker="active",
    outages=0,
):
    """Yields host:port. With `status`, every request gets that answer.

    The first `outages` get 503. `marker` is each project's status.
    `tamper` may change a file's entry in a page, or withhold it.
    """
    files = {wheel.name: wheel.read_bytes() for wheel in wheels}
    expected = password and "Basic " + base64.b64encode(f"me:{password}".encode()).decode()

    failures = iter([503] * outages)

    def page(project, html):
        entries = [
            {
                "filename": name,
                "url": f"/files/{name}",
                "hashes": {"sha256": hashlib.sha256(data).hexdigest()},
            }
            | {"size": len(data), "upload-time": uploaded}
            for name, data in files.items()
            if name.partition("-")[0].replace("_", "-") == project
        ]
        entries = [changed for entry in entries if (changed := tamper(entry, html))]
        if html:
            return "".join(map(_anchor, entries)).encode()
        return (
            entries
            and json.dumps(
                {
                    "meta": {"api-version": "1.0"},
                    "name": project,
                    "files": entries,
                    "project-status": {"status": marker},
                }
            ).encode()
        )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.strip("/").rpartition("/")[2]
            html = self.headers.get("Accept", "").startswith(
                ("text/html", "application/vnd.pypi.simple.v1+html")
            )
            body = (files.get(name) if self.path.startswith("/files/") else page(name, html)) or b""
            body = b"{}" if self.path == "/simple/" else b"" if self.path.startswith("/wrong") else body
            refused = expected and self.headers.get("Authorization") != expected
            code = 401 if refused else status if status != 200 or body else 404
            code = next(failures, code)
            self.send_response(code)
            self.send_header("Content-Type", "text/html" if html else "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", str(len(body) if code == 200 else 0))
            self.end_headers()
            if code == 200 and self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def closed_address():
    """Where a server of ours has just stopped listening."""
    with serving() as address:
        return address
