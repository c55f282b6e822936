"""Renders rows with a chat template, and without transformers, whose rendering is being tested."""

import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_GENERATION = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _settings(folder: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(Path(folder, "tokenizer_config.json").read_bytes()))
    return {}


def source_in(folder: str) -> str | None:
    if (path := Path(folder, "chat_template.jinja")).is_file():
        return path.read_text(encoding="utf-8")
    source = _settings(folder).get("chat_template")
    return source if isinstance(source, str) else None


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    def __init__(self, source: str, tokens: dict[str, Any]) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self._source = _GENERATION.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source)
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.filters["tojson"] = _as_json
        self._environment.globals |= tokens | {"strftime_now": time.strftime, "add_generation_prompt": False}
        self._compiled: Any = None

    def render(self, row: dict[str, Any]) -> str | None:
        """None for a row that it refuses."""
        with suppress(Exception):
            self._compiled = self._compiled or self._environment.from_string(self._source)
            return str(self._compiled.render(messages=row["messages"], tools=row.get("tools")))
        return None
