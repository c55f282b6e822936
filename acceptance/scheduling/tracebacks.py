"""Picks from a failed process's output the lines that say why it failed."""

import re

from acceptance.scheduling.logs import last_lines

_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_OPENING = "Traceback (most recent call last):"
_LINKS = ("The above exception was the direct cause", "During handling of the above exception")
_FATAL = "Fatal Python error"
_MARKERS = re.compile(r"\s*[~^]+")
_FRAME_LINES, _CAUSE_FRAME_LINES, _MESSAGE_LINES, _CAUSES = 10, 4, 3, 2
_MOST_LINES = 100_000


def _shortened(traceback: list[str], frame_lines: int) -> list[str]:
    """Its innermost frames and the start of its message. Whatever was printed after it is left out."""
    opening, *rest = traceback
    depth = next((at for at, line in enumerate(rest) if not line.startswith(" ")), len(rest))
    frames, message = rest[:depth], rest[depth:]
    kept = frames[-frame_lines:]
    while kept and not kept[0].startswith("  File"):
        kept.pop(0)
    gap = ["  ..."] if len(kept) < len(frames) else []
    links = [line for line in message if line.startswith(_LINKS)]
    # Nothing marks the end of a message, so it goes on only after a line that leads into more.
    own = message[:1]
    for line in message[1:_MESSAGE_LINES]:
        if line in links or not (own[-1].endswith(":") or line.startswith((" ", "\t"))):
            break
        own.append(line)
    return [opening, *gap, *kept, *own, *links]


def _last_chain(lines: list[str]) -> list[list[str]]:
    """The last traceback and those that it names as its causes, each up to the start of the next."""
    starts = [at for at, line in enumerate(lines) if line == _OPENING]
    # What __del__ and atexit handlers raise while Python shuts down follows from the failure.
    starts = [at for at in starts if not lines[at - 1].startswith("Exception ignored")] or starts
    chain: list[list[str]] = []
    end = len(lines)
    for start in reversed(starts):
        chain.insert(0, lines[start:end])
        end = start
        if not lines[start - 1].startswith(_LINKS):
            break
    return chain


def excerpt(output: str, count: int, *, crashed: bool = False) -> list[str]:
    """The last traceback with its causes, or else the last `count` lines. `crashed` is for a signal."""
    lines = [_RANK_PREFIX.sub("", line) for line in last_lines(output, _MOST_LINES)]
    lines = [line for line in lines if line.strip() and not _MARKERS.fullmatch(line)]
    fatal = [at for at, line in enumerate(lines) if line.startswith(_FATAL)]
    if fatal:
        threads = (at for at in range(fatal[-1], len(lines)) if lines[at].startswith("Current thread"))
        current = next(threads, fatal[-1] + 1)
        return [lines[fatal[-1]], *lines[current : current + count - 1]]
    chain = [] if crashed else _last_chain(lines)
    if not chain:
        return lines[-count:]
    *causes, last = chain
    shown = [*causes[:1], *causes[1:][-(_CAUSES - 1) :]]
    return [
        *(line for cause in shown for line in _shortened(cause, _CAUSE_FRAME_LINES)),
        *_shortened(last, _FRAME_LINES),
    ]
