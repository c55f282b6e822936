"""Starts the user's server on a free loopback port, waits for it, and asks it one question."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .. import wire
from ..job import Job
from ..recorder import Recorder, describe
from .inside import WANTED

_HOST = "127.0.0.1"
_REPLY_BYTES = 4 * 2**20
_REPORT_SECONDS = 10
_HOOK = """import sys
sys.path.append({root!r})
from {package}.inside import watch
watch({job!r})
"""


def _call(port: int, path: str, body: dict[str, Any] | None, timeout: float | None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(_HOST, port, timeout=timeout)) as connection:
        content = None if body is None else json.dumps(body)
        connection.request(
            "GET" if body is None else "POST", path, content, {"Content-Type": "application/json"}
        )
        reply = connection.getresponse()
        return reply.status, reply.read(_REPLY_BYTES)


def _wait_until_ready(server: subprocess.Popen[bytes], port: int, path: str) -> None:
    """The supervisor's limits end this wait."""
    while server.poll() is None:
        with suppress(OSError, http.client.HTTPException):
            if _call(port, path, None, 5)[0] == 200:
                return
        time.sleep(0.2)
    raise RuntimeError(f"the server ended with {server.returncode} before it was ready")


def _ask(port: int, request: dict[str, Any]) -> dict[str, Any]:
    try:
        status, content = _call(port, "/v1/chat/completions", request, None)
    except (OSError, http.client.HTTPException) as error:
        return {"problem": f"the connection broke ({describe(error)})"}
    shown = " ".join(content[:500].decode(errors="replace").split())
    if status != 200:
        return {"problem": f"it answered HTTP {status}: {shown}"}
    try:
        reply = json.loads(content)
        choice = reply["choices"][0]
        tokens = (reply.get("usage") or {}).get("completion_tokens")
        return {
            "text": str(choice["message"]["content"] or "")[-100_000:],
            "finish_reason": choice.get("finish_reason") and str(choice["finish_reason"]),
            "completion_tokens": tokens if isinstance(tokens, int) else None,
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {"problem": f"its reply is no chat completion: {shown}"}


def _usage(folder: Path) -> wire.Usage:
    """Of all the server's processes together."""
    (folder / WANTED).touch()
    deadline = time.monotonic() + _REPORT_SECONDS
    while not any(folder.glob("usage-*.report")) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.5)  # For the others.
    reports = [json.loads(path.read_bytes()) for path in sorted(folder.glob("usage-*.report"))]
    merged = {
        key: {k: v for r in reports for k, v in r[key].items()} for key in ("ran", "exercised", "origins")
    }
    return wire.Usage(
        **merged,
        libraries=list(dict.fromkeys(name for r in reports for name in r["libraries"]))[:400],
        changed=sorted({name for r in reports for name in r["changed"]}),
    )


def ask_server(job: Job, serve: dict[str, Any], recorder: Recorder) -> None:
    folder = Path(job.folder)
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    places = {"model": job.model, "adapter": serve["adapter"], "host": _HOST, "port": str(port)}

    def filled(word: str) -> str:
        return re.sub(r"\{(model|adapter|host|port)\}", lambda match: places[match[1]] or "", word)

    (folder / "hook").mkdir()
    hook = _HOOK.format(
        root=str(Path(__file__).parents[__name__.count(".")]),
        package=__package__,
        job=str(folder / "job.json"),
    )
    (folder / "hook/sitecustomize.py").write_text(hook, encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(folder / "hook"), os.environ.get("PYTHONPATH")]))
    recorder.heartbeat("starting the server")
    started = time.monotonic()
    # The keeper ends it, with all that it has started, when this process exits.
    server = subprocess.Popen(list(map(filled, serve["command"])), env=os.environ | {"PYTHONPATH": path})
    _wait_until_ready(server, port, serve["ready"])
    ready = time.monotonic()
    recorder.heartbeat("asking")
    request: dict[str, Any] = {
        "model": filled(serve["name"]),
        "messages": [{"role": "user", "content": serve["question"]}],
    }
    request |= {"max_tokens": serve["max_tokens"], "temperature": 0, **serve["request"], "stream": False}
    answer = wire.Answer(
        **_ask(port, request), ready_seconds=ready - started, seconds=time.monotonic() - ready
    )
    recorder.write(answer=answer, usage=_usage(folder))
    if server.poll() is not None:
        raise RuntimeError(f"the server ended with {server.returncode} when it was asked")
