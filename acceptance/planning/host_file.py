"""Loads the machine's own settings. Every command calls this, so it imports little until it must."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from acceptance.errors import UsageError

if TYPE_CHECKING:
    from acceptance.contracts.host import Host

_DEFAULT = Path("/etc/train-acceptance/host.yml")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _host_file() -> Path | None:
    if named := os.environ.get("TRAIN_ACCEPTANCE_HOST"):
        return Path(named).absolute()
    return _DEFAULT if _DEFAULT.exists() else None


def load_host() -> "Host":
    from pydantic import ValidationError

    from acceptance.contracts.host import Host
    from acceptance.planning.validation import describe_all
    from acceptance.planning.yaml_file import read_yaml

    if (path := _host_file()) is None:
        return Host()
    try:
        host = Host.model_validate(read_yaml(path, "host settings"))
    except ValidationError as error:
        raise UsageError(f"{path}: {' '.join(describe_all(error))}") from None

    def located(folder: str) -> str:
        return str(path.parent / os.path.expanduser(os.path.expandvars(folder)))  # noqa: PTH111

    host.models = {alias: str(path.parent / folder) for alias, folder in host.models.items()}
    host.cache = host.cache and located(host.cache)
    host.model_cache = host.model_cache and located(host.model_cache)
    return host


def proxy_variables(host: "Host") -> dict[str, str]:
    """In both spellings, since programs differ in which they read."""
    if host.proxy is None:
        return {}
    bypass = ",".join([*host.proxy.bypass, *_LOOPBACK])
    variables = {"http_proxy": host.proxy.url, "https_proxy": host.proxy.url, "no_proxy": bypass}
    return variables | {name.upper(): value for name, value in variables.items()}


def _host_variables(host: "Host") -> dict[str, str]:
    """A variable that is set already goes before the settings."""
    variables = {}
    if host.cache and not os.environ.get("TRAIN_ACCEPTANCE_CACHE"):
        variables["TRAIN_ACCEPTANCE_CACHE"] = host.cache
    if host.model_cache and not os.environ.get("HF_HUB_CACHE"):
        variables["HF_HUB_CACHE"] = host.model_cache
    if not (os.environ.get("https_proxy") or os.environ.get("HTTPS_PROXY")):
        variables |= proxy_variables(host)
    return variables


@contextmanager
def host_settings_applied() -> Iterator[None]:
    """Through variables, which uv, the hub's client and requests all read."""
    variables = _host_variables(load_host()) if _host_file() else {}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
