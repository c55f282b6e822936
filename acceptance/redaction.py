"""Keeps credentials out of the evidence and the terminal."""

import ast
import fnmatch
import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
# A password may hold a slash that should have been escaped. A port followed by a path is no password.
_USERINFO = re.compile(r"(?<=://)([^/\s\"]+|[^/\s:@\"]+:(?!\d+/)[^\s@\"]+)@")
_QUERY_SECRET = re.compile(r"(?i)([?&](?:[\w-]*(?:token|key|signature|password|secret)|sig)=)[^&\s'\"]+")
# "token" counts only where it names a credential: eos_token and max_tokens are training arguments.
_SECRET_NAME = re.compile(
    r"(?i)password|passwd|(^|_)(secret|credentials?|(api|access|private|wandb)_?key)(_|$)"
    r"|(^|(hub|hf|auth|access|api)_)token$"
)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|PAT)$")
_ASSIGNMENT = re.compile(r"[A-Z][A-Z0-9_]*=(?!=)")
# As Hydra, OmegaConf and LLaMA-Factory take their overrides.
_OVERRIDE = re.compile(r"[+~]{0,2}[A-Za-z_][\w./-]*=(?!=)")
_SHORTEST, _SHORTEST_IN_A_PATH = 6, 8
_DOUBTFUL_NAME = re.compile(
    r"(?i)(^|_)(pass(?!_env$)|(?<=_)pwd|jwt|auth|authorization|bearer|cookie|dsn|headers?|webhook)(_|$)"
    r"|token$|^HF_TOKEN|(^|_)(licen[cs]e|passphrase)(_|$)|(^|_)key$|(api|secret|access|private)key"
)
_OF_A_TOKENIZER = re.compile(
    r"(?i)(^|_)([be]o[a-z]|pad|unk|sep|cls|mask|stop|start|end|first|last|per|special|placeholder|image|video|audio)_token$"
)
# A key of a row or of a mapping, as in `prompt_key`, is text too.
_OF_A_ROW = re.compile(
    r"(?i)(^|_)(text|prompt|input|output|label|target|source|column|response|answer|question|messages?|content"
    r"|role|image|video|sort|group|cache|metric|loss|reward|fn|chosen|rejected)_key$"
)
_HARMLESS_VARIABLE = re.compile(
    r"(OMP|MKL|KMP|OPENBLAS|NCCL|GLOO|CUDA|CUBLAS|CUDNN|TORCH|PYTORCH|TRITON|ACCELERATE|FSDP|DS|KT|LC)_\w+"
    r"|PYTHON\w+|TRANSFORMERS_VERBOSITY|(LD_LIBRARY_)?PATH|LANG|TZ|WANDB_MODE"
)
_HARMLESS_VALUE = re.compile(r"(?i)[\d.]{0,5}|true|false|yes|no|on|off|auto|\{\w+\}")
_LIKE_A_KEY = re.compile(r"(?!GPU-|MIG-)(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=-]{16,}")
_OF_AN_INDEX = re.compile(r"(?i)index|find.links")
_PATH_WORDS = ("packages", "projects", "repository", "artifactory", "_packaging", "releases", "download")
_LONG_WORD = re.compile(r"(?=[\w.+/-]*\d)[\w.+/-]{12,}|(?<=[Bb]earer )\S+|(?<=[Bb]earer%20)[^\s,]+")
_RECORDED = re.compile(r"sha256-[0-9a-f]{16}|\*\*\*")


def _is_secret(name: str) -> bool:
    name = name.lstrip("-").replace("-", "_")
    return bool(_SECRET_NAME.search(name) or _SECRET_VARIABLE.search(name))


def _named_words(
    words: list[Any], name: str, assignment: re.Pattern[str] = _ASSIGNMENT
) -> Iterator[tuple[str, Any, str]]:
    """Each item of a list, as a prefix, a value and the value's name. In a command, a flag names a value."""
    flag = ""
    for word in words:
        is_flag = isinstance(word, str) and word.startswith("-")
        # The value of a secret's flag may end in "=", as base64 does.
        assigns = isinstance(word, str) and assignment.match(word) and not _may_be_secret(flag)
        if (is_flag and "=" in word) or assigns:
            key, _, value = word.partition("=")
            yield f"{key}=", value, key
        else:
            yield "", word, "" if is_flag else flag or name
        flag = word if is_flag and "=" not in word else ""


def _mask_urls(text: str) -> str:
    return _QUERY_SECRET.sub(rf"\1{MASK}", _USERINFO.sub(f"{MASK}@", text))


def without_credentials(value: Any, name: str = "") -> Any:
    """A JSON value with credentials masked by their place alone, so that it is the same on any machine."""
    if isinstance(value, dict):
        return {key: without_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        masked = ((prefix, without_credentials(item, own)) for prefix, item, own in _named_words(value, name))
        return [prefix + item if prefix else item for prefix, item in masked]
    if isinstance(value, str):
        return MASK if _is_secret(name) else _mask_urls(value)
    return value


def _digest(text: str) -> str:
    return text if _RECORDED.fullmatch(text) else f"sha256-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _may_be_secret(name: str) -> bool:
    """Of an argument. A tokenizer's own tokens, like `eos_token`, are text."""
    name = re.sub(r"[-./]", "_", name.lstrip("-+~"))
    is_text = _OF_A_TOKENIZER.search(name) or _OF_A_ROW.search(name)
    return _is_secret(name) or bool(_DOUBTFUL_NAME.search(name) and not is_text)


def _is_harmless(name: str, value: str) -> bool:
    """Of a variable."""
    known = _HARMLESS_VARIABLE.fullmatch(name) and not (_may_be_secret(name) or _LIKE_A_KEY.fullmatch(value))
    return bool(known or _HARMLESS_VALUE.fullmatch(value))


def describes_a_machine(name: str) -> bool:
    """Whether a variable is one that differs from host to host, as PATH and NCCL's do."""
    return bool(
        _HARMLESS_VARIABLE.fullmatch(name) or re.search(r"(?i)(home|path|dir|cache|proxy|host\w*)$", name)
    )


def masked_variables(variables: Mapping[str, str], command: list[str]) -> dict[str, str]:
    """Those of `env`, and of a command's assignments, of whose values the settings keep nothing."""
    assigned = dict(word.split("=", 1) for word in command if _ASSIGNMENT.match(word))
    return {name: value for name, value in {**variables, **assigned}.items() if _is_secret(name)}


def _path_tokens(url: str) -> list[str]:
    """The parts of an index's path that could be a token: some registries have it there."""
    path = url.partition("://")[2].partition("?")[0].split("/")[1:] if url.startswith("http") else []
    return [part for part in path if len(part) >= _SHORTEST_IN_A_PATH and part not in _PATH_WORDS]


def _without_path_tokens(url: str) -> str:
    return "/".join(_digest(part) if part in _path_tokens(url) else part for part in url.split("/"))


def _as_json(text: str) -> Any:
    """The mapping or list that a text spells out, in JSON or as Python prints it. Otherwise None."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return None


def _as_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _leaves(value: Any, name: str, change: Callable[[str, str, bool], str], *, variable: bool = False) -> Any:
    """A JSON value in which `change` has seen each text, with its name and whether that is a variable's."""
    if isinstance(value, dict):
        return {key: _leaves(item, str(key), change, variable=name == "env") for key, item in value.items()}
    if isinstance(value, list):
        words = (
            (prefix, _leaves(item, own, change, variable=bool(_ASSIGNMENT.match(prefix))))
            for prefix, item, own in _named_words(value, name, _OVERRIDE)
        )
        return [prefix + item if prefix else item for prefix, item in words]
    if not isinstance(value, str):
        return value
    if (replaced := change(value, name, variable)) != value:
        return replaced
    if inner := _as_json(value):
        changed = _leaves(inner, "", change)
        return value if changed == inner else json.dumps(changed)
    if name == "-c" and len(command := _as_words(value)) > 1:  # A shell's command.
        changed = _leaves(command, "", change)
        return value if changed == command else shlex.join(changed)
    return value


def _spellings(secret: str) -> set[str]:
    """As a program may print it: escaped by repr or JSON, once or twice, or for a URL."""

    def escaped(text: str) -> set[str]:
        as_json = {json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
        as_bytes = repr(text.encode(errors="replace"))[2:-1]
        return {repr(text)[1:-1], repr(f'{text}"')[1:-2], ascii(text)[1:-1], as_bytes, *as_json}

    once = escaped(secret)
    twice = {spelling for text in once for spelling in escaped(text)}
    return {secret, quote(secret, safe="", errors="replace"), *once, *twice}


def for_the_record(value: Any) -> Any:
    """A JSON value with a digest in the place of all that may be a credential, so that a change still shows.

    Evidence of any release gives the same result as the config that it was made from.
    """

    def recorded(text: str, name: str, variable: bool) -> str:
        if not _is_harmless(name, text) if variable else _may_be_secret(name):
            return _digest(text)
        return _without_path_tokens(text) if _OF_AN_INDEX.search(name) else text

    return _leaves(without_credentials(value), "", recorded)


class Redactor:
    """Masks, in free text, every credential that it has been shown."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables, self._masks = variables, dict[str, str]()
        self.learn(dict(variables))

    def _note(self, text: str, name: str, variable: bool) -> str:
        if name == "pass-env":
            self.learn({"env": {key: self._variables[key] for key in fnmatch.filter(self._variables, text)}})
        doubtful = variable and not (_is_harmless(name, text) or os.path.lexists(text))
        found = [text, *_LONG_WORD.findall(text)] if doubtful or _may_be_secret(name) else []
        for userinfo in _USERINFO.findall(text):
            password = userinfo.partition(":")[2] or userinfo
            found += [password, unquote(password)]
        self._masks |= {
            spelling: MASK for secret in found if len(secret) >= _SHORTEST for spelling in _spellings(secret)
        }
        for url in re.split(r"[\s,]+", text) if _OF_AN_INDEX.search(name) else ():
            for part in _path_tokens(url):  # With its slashes: it may as well be a project's name.
                self._masks[f"/{part}/" if part.isalpha() else part] = f"/{MASK}/" if part.isalpha() else MASK
        return text

    def learn(self, value: Any, name: str = "") -> None:
        _leaves(value, name, self._note)

    def __call__(self, text: str) -> str:
        for secret in sorted(self._masks, key=len, reverse=True):
            text = text.replace(secret, self._masks[secret])
        return _mask_urls(text)
