"""Lays out what a project would have before a release: a config, and a wheel in dist/."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from acceptance.cache import cache_folder
from acceptance.environment.candidates import proven_python
from acceptance.environment.from_index import fetch_pins, parse_pins
from acceptance.environment.installer import Installer
from acceptance.errors import UsageError
from acceptance.pipeline.workspace import workspace
from acceptance.planning.config_file import load_config

_CONFIG = Path(__file__).with_suffix(".yml")
_WHEEL = "llamafactory==0.9.5"


def set_up_demo(folder: Path, redact: Callable[[str], str]) -> tuple[Path, Path, Path]:
    """The config, the folder with the wheel, and the place for the evidence."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty, and was left as it is.", "Give --output a new folder.")
    config = load_config(_CONFIG)
    config.config.environment.python = proven_python()
    with workspace(secrets.token_hex(8)) as scratch:
        installer = Installer(
            config.config.environment, config, cache_folder(), scratch, redact, offline=False
        )
        (wheel,) = fetch_pins(installer, parse_pins([_WHEEL]).values(), cache_folder())
    (folder / "dist").mkdir(parents=True)
    shutil.copy(wheel, folder / "dist")
    text = _CONFIG.read_text(encoding="utf-8").replace('"3.12"', f'"{proven_python()}"')
    (folder / "acceptance.yml").write_text(text, encoding="utf-8")
    return folder / "acceptance.yml", folder / "dist", folder / "evidence"
