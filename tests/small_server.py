"""A candidate whose cases pass in a second: a real server, written with the standard library alone."""

from benchmarks.stacks import cases
from benchmarks.stacks.wheels import small_wheel
from tests.index_server import closed_address

SOURCE = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer

def is_broken():
    {broken}

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        while sys.argv[2:3] and os.path.exists(sys.argv[2] + ".hold"):
            open(sys.argv[2] + ".held", "w").close()
            time.sleep(0.05)
        self.do_GET()
        choice = {{"message": {{"content": "Rome" if is_broken() else "Paris"}}, "finish_reason": "stop"}}
        self.wfile.write(json.dumps({{"choices": [choice], "usage": {{"completion_tokens": 1}}}}).encode())

def main():
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def server_wheel(folder, broken="return False", needs=()):
    metadata = "".join(f"Requires-Dist: {name}\n" for name in needs)
    return small_wheel(folder / "dist", "lib", {"lib.py": SOURCE.format(broken=broken)}, metadata=metadata)


def case(*words):
    """While the first word plus `.hold` is a file, it does not answer, and makes that word plus `.held`."""
    command = ["python", "-c", "import lib; lib.main()", "{port}", *map(str, words)]
    return {"recipe": "serve", "serve": {"command": command}}


def variables(folder):
    return {
        "UV_DEFAULT_INDEX": f"http://{closed_address()}/simple",
        "TRAIN_ACCEPTANCE_CACHE": str(folder / "cache"),
    }


def command(folder, *words, **more):
    return cases.command(folder, *words, variables=variables(folder) | more)
