"""python describe.py FILE: writes what this Python has installed."""

import json
import platform
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any


def _paths(distribution: metadata.Distribution) -> list[str]:
    return [line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]


def _modules(distribution: metadata.Distribution) -> list[str]:
    tops = (path.partition("/")[0] for path in _paths(distribution) if path.endswith((".py", ".so")))
    declared = (distribution.read_text("top_level.txt") or "").split()
    return sorted({name for top in (*tops, *declared) if (name := top.partition(".")[0]).isidentifier()})


def _programs(distribution: metadata.Distribution) -> list[str]:
    """The names of its files beside the interpreter, entry points or not."""
    return [path.rpartition("/")[2] for path in _paths(distribution) if "../bin/" in path]


def _described(distribution: metadata.Distribution) -> dict[str, Any]:
    return {
        "name": distribution.metadata["Name"],
        "version": distribution.version,
        "requires": distribution.requires or [],
        "extras": distribution.metadata.get_all("Provides-Extra") or [],
        "modules": _modules(distribution),
        "path_files": [path for path in _paths(distribution) if path.endswith(".pth") and "/" not in path],
        "programs": _programs(distribution),
        "scripts": {e.name: e.value for e in distribution.entry_points if e.group == "console_scripts"},
    }


if __name__ == "__main__":
    readable = (
        one for one in metadata.distributions() if one.read_text("METADATA") or one.read_text("PKG-INFO")
    )
    facts = {
        "python": platform.python_version(),
        "programs": sysconfig.get_path("scripts"),
        "folders": [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))],
        "packages": [_described(one) for one in readable if one.metadata["Name"]],
    }
    Path(sys.argv[1]).write_text(json.dumps(facts), encoding="utf-8")
