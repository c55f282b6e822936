"""Keeps credentials out of the evidence and the terminal."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

MASK = "***"
_USERINFO = re.compile(r"(?<=://)([^/\s'\"]+)@")
_QUERY_SECRET = re.compile(r"(?i)([?&](?:[\w-]*(?:token|key|signature|password|secret)|sig)=)[^&\s'\"]+")
# "token" counts only where it names a credential: eos_token and max_tokens are training arguments.
_SECRET_NAME = re.compile(
    r"(?i)(^|_)(password|passwd|secret|credentials?|(api|access|private)_?key)(_|$)"
    r"|(^|(hub|hf|auth|access|api)_)token$"
)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|PAT)$")
_SHORTEST = 6


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VARIABLE.search(name))


def _mask_urls(text: str) -> str:
    return _QUERY_SECRET.sub(rf"\1{MASK}", _USERINFO.sub(f"{MASK}@", text))


def without_credentials(value: Any, name: str = "") -> Any:
    """A JSON value with credentials masked by their place alone, so that it is the same on any machine."""
    if isinstance(value, dict):
        return {key: without_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item, name) for item in value]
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
            for item in value:
                self.learn(item, name)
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
