"""Loads the machine's own settings."""

import os
from pathlib import Path

from pydantic import ValidationError

from acceptance.contracts.host import Host
from acceptance.errors import UsageError
from acceptance.planning.config_file import describe_invalid
from acceptance.planning.yaml_file import read_yaml

_DEFAULT = Path("/etc/train-acceptance/host.yml")


def load_host() -> Host:
    named = os.environ.get("TRAIN_ACCEPTANCE_HOST")
    path = Path(named).absolute() if named else _DEFAULT
    if not named and not path.exists():
        return Host()
    try:
        host = Host.model_validate(read_yaml(path, "host settings"))
    except ValidationError as error:
        raise UsageError(f"{path}: {describe_invalid(error)}") from None
    host.models = {alias: str(path.parent / folder) for alias, folder in host.models.items()}
    return host
