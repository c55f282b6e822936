"""Keeps credentials out of the evidence and the terminal."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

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
_SHORTEST, _SHORTEST_IN_A_PATH = 6, 8
_DOUBTFUL_NAME = re.compile(
    r"(?i)(^|_)(pass(?!_env$)|(?<=_)pwd|jwt|auth|authorization|bearer|cookie|dsn|headers?|webhook)(_|$)"
    r"|token$|^HF_TOKEN"
)
_OF_A_TOKENIZER = re.compile(
    r"(?i)(^|_)([be]o[a-z]|pad|unk|sep|cls|mask|stop|start|end|first|last|per|special|placeholder|image|video|audio)_token$"
)
_HARMLESS_VARIABLE = re.compile(
    r"(OMP|MKL|KMP|OPENBLAS|NCCL|GLOO|CUDA|CUBLAS|CUDNN|TORCH|PYTORCH|TRITON|ACCELERATE|FSDP|DS|KT|LC)_\w+"
    r"|PYTHON\w+|TRANSFORMERS_VERBOSITY|(LD_LIBRARY_)?PATH|LANG|TZ|WANDB_MODE"
)
_HARMLESS_VALUE = re.compile(r"(?i)[\d.]{0,5}|true|false|yes|no|on|off|auto|\{\w+\}")
_OF_AN_INDEX = re.compile(r"(?i)index|find.links")
_PATH_WORDS = ("packages", "projects", "repository", "artifactory", "_packaging", "releases", "download")
_LONG_WORD = re.compile(r"(?=[\w.+/-]*\d)[\w.+/-]{12,}|(?<=[Bb]earer )\S+|(?<=[Bb]earer%20)[^\s,]+")
_RECORDED = re.compile(r"sha256-[0-9a-f]{16}|\*\*\*")


def _is_secret(name: str) -> bool:
    name = name.lstrip("-").replace("-", "_")
    return bool(_SECRET_NAME.search(name) or _SECRET_VARIABLE.search(name))


def _named_words(words: list[Any], name: str) -> Iterator[tuple[str, Any, str]]:
    """Each item of a list, as a prefix, a value and the value's name. In a command, a flag names a value."""
    flag = ""
    for word in words:
        is_flag = isinstance(word, str) and word.startswith("-")
        if (is_flag and "=" in word) or (isinstance(word, str) and _ASSIGNMENT.match(word)):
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
    name = name.lstrip("-").replace("-", "_")
    return _is_secret(name) or bool(_DOUBTFUL_NAME.search(name) and not _OF_A_TOKENIZER.search(name))


def _is_harmless(name: str, value: str) -> bool:
    """Of a variable."""
    known = _HARMLESS_VARIABLE.fullmatch(name) and not _may_be_secret(name)
    return bool(known or _HARMLESS_VALUE.fullmatch(value))


def _path_tokens(url: str) -> list[str]:
    """The parts of an index's path that could be a token: some registries have it there."""
    path = url.partition("://")[2].partition("?")[0].split("/")[1:] if url.startswith("http") else []
    return [part for part in path if len(part) >= _SHORTEST_IN_A_PATH and part not in _PATH_WORDS]


def _without_path_tokens(url: str) -> str:
    return "/".join(_digest(part) if part in _path_tokens(url) else part for part in url.split("/"))


def _leaves(value: Any, name: str, change: Callable[[str, str, bool], str], *, variable: bool = False) -> Any:
    """A JSON value in which `change` has seen each text, with its name and whether that is a variable's."""
    if isinstance(value, dict):
        return {key: _leaves(item, str(key), change, variable=name == "env") for key, item in value.items()}
    if isinstance(value, list):
        words = (
            (prefix, _leaves(item, own, change, variable=bool(_ASSIGNMENT.match(prefix))))
            for prefix, item, own in _named_words(value, name)
        )
        return [prefix + item if prefix else item for prefix, item in words]
    return change(value, name, variable) if isinstance(value, str) else value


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
        self._masks |= {secret: MASK for secret in found if len(secret) >= _SHORTEST}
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
