"""Keeps credentials out of the evidence and the terminal."""

import re
from collections.abc import Iterator, Mapping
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
_SHORTEST = 6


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


class Redactor:
    """Masks, in free text, every credential that it has been shown."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._secrets: set[str] = set()
        self.learn(dict(variables))

    def learn(self, value: Any, name: str = "") -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self.learn(item, str(key))
        elif isinstance(value, list):
            for _, item, own in _named_words(value, name):
                self.learn(item, own)
        elif isinstance(value, str):
            found = [value] if _is_secret(name) else []
            for userinfo in _USERINFO.findall(value):
                password = userinfo.partition(":")[2] or userinfo
                found += [password, unquote(password)]
            self._secrets.update(secret for secret in found if len(secret) >= _SHORTEST)

    def __call__(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return _mask_urls(text)
