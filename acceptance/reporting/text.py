"""Makes text from a job or a config safe to print."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# GitHub finds mentions, emoji and bare links after it has read the escapes. A comment splits them.
_AUTOLINKED = re.compile(r"@|://|(?<=www)\.|:(?=[\w+-]+:)")


def printable(text: str) -> str:
    """Without terminal escapes and control characters."""
    return _CONTROLS.sub(" ", _ESCAPES.sub("", text)).encode(errors="replace").decode()


def inert(text: str) -> str:
    """No terminal escape survives, and nothing that GitHub would take for a workflow command."""
    text = printable(text)
    # Wrapping can bring any word to the start of a line, where "::" opens a command.
    return re.sub(r"(?<!\S):{2,}", lambda colons: " ".join(colons[0]), text).replace("##[", "## [")


def markdown(text: str) -> str:
    """One line, fit for a table's cell, in which nothing is a link, a mention, a tag or emphasis."""
    flat = " ".join(inert(text).split())
    escaped = re.sub(r"[\\`*\[\]<>|&~#$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", flat)
    return _AUTOLINKED.sub(r"<!---->\g<0><!---->", escaped)


def fenced(lines: Iterable[str], language: str = "text") -> str:
    text = inert("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def markdown_table(head: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    cells = [[markdown(cell) for cell in row] for row in rows]
    return tabulate(cells, head, tablefmt="github", stralign=None, disable_numparse=True)


def annotation(level: str, title: str, message: str) -> str:
    """The one workflow command that is ever printed."""

    def escaped(text: str, characters: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in characters else c for c in inert(text))

    properties, data = "%\r\n:,", "%\r\n"
    return f"::{level} title={escaped(title[:200], properties)}::{escaped(message[:4000], data)}"
