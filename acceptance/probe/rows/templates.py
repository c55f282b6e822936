"""Renders rows with a chat template, and without transformers, whose rendering is being tested."""

import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..subject.tokenizer import tokenizer_settings
from .text_index import shared_start

_GENERATION = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_MARK = "\ue000"
_ANSWER = "\ue001"
_PROMPT_END = 8


def source_in(folder: str) -> str | None:
    path = Path(folder, "chat_template.jinja")
    if path.is_file():
        return path.read_text(encoding="utf-8")
    source = tokenizer_settings(folder).get("chat_template")
    return source if isinstance(source, str) else None


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    def __init__(self, source: str, tokens: dict[str, Any]) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def as_condition(tag: re.Match[str]) -> str:
            if tag[2]:
                return f"{tag[1]}endif{tag[3]}"
            return f"{tag[1]}if true %}}{{{{ generation_mark }}}}{{% set _ = 0{tag[3]}"

        self._source = _GENERATION.sub(as_condition, source)
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.filters["tojson"] = _as_json
        self._environment.globals |= tokens | {"strftime_now": time.strftime, "add_generation_prompt": False}
        self._environment.globals["generation_mark"] = ""
        self._compiled: Any = None

    def render(self, row: dict[str, Any], **variables: Any) -> str | None:
        """None for a row that it refuses."""
        with suppress(Exception):
            self._compiled = self._compiled or self._environment.from_string(self._source)
            return str(self._compiled.render(messages=row["messages"], tools=row.get("tools"), **variables))
        return None

    def lead_in(self, row: dict[str, Any], index: int) -> str:
        """What the model is to write before the answer in message `index`, such as an empty thought.

        That is what follows the generation prompt, or the start of a generation block if that is earlier.
        """
        earlier = row["messages"][:index]
        answer = row["messages"][index] | {"content": _ANSWER}
        prompt = self.render(row | {"messages": earlier}, add_generation_prompt=True)
        marked = self.render(row | {"messages": [*earlier, answer]}, generation_mark=_MARK)
        if prompt is None or marked is None or _ANSWER not in marked:
            return ""
        before = marked.partition(_ANSWER)[0]
        text = before.replace(_MARK, "")
        # A template may render earlier turns differently once another follows, so only its end is sought.
        ending = prompt.strip()[-_PROMPT_END:]
        if ending in text:
            start = text.rfind(ending) + len(ending)
        else:
            start = shared_start(len(prompt), lambda size: text.startswith(prompt[:size]))
        opened = before.count(_MARK) > sum(message["role"] == "assistant" for message in earlier)
        return max(text[start:], before.rpartition(_MARK)[2] if opened else "", key=len)
