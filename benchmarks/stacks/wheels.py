"""Fetches, edits and makes wheels."""

import io
import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import FileLock

from acceptance.cache import cache_folder
from acceptance.contracts.config import Config, Environment
from acceptance.environment.from_index import fetch_pins, parse_pins
from acceptance.environment.installer import Installer
from acceptance.environment.records import record_hash
from acceptance.planning.config_file import ConfigFile

Edit = Callable[[str], str | None]
"""From a file's text to its new text, or to None if it is to be left out."""

# Known to be healthy together.
TORCH = "torch==2.13.0"
TRANSFORMERS = "transformers==5.27.1"
ACCELERATE = "accelerate==1.16.0"
PEFT = "peft==0.22.0"
TRL = "trl==1.20.0"
BITSANDBYTES = "bitsandbytes==0.51.0"
SCHEDULE_FREE = "schedulefree==1.4.1"
LION = "lion-pytorch==0.2.5"
DEEPSPEED = "deepspeed==0.20.3"
SWIFT = "ms-swift==4.6.0"
LLAMAFACTORY = "llamafactory==0.9.5"
LIGHTNING = "lightning==2.6.6"
LITGPT = "litgpt==0.5.13"
SENTENCE_TRANSFORMERS = "sentence-transformers==6.3.0"
LITGPT_STACK = [TORCH, "requests"]
TRAINER_STACK = [TORCH, TRANSFORMERS, ACCELERATE, PEFT]
ZERO_STACK = [*TRAINER_STACK, DEEPSPEED, "setuptools"]
LLAMAFACTORY_STACK = ["torch==2.9.1", "torchvision==0.24.1", "torchaudio==2.9.1"]

COMMAND = [sys.executable, "-m", "acceptance"]


def installer(folder: Path) -> Installer:
    config = ConfigFile(Path(), Config.model_construct(cases={}))
    return Installer(Environment(), config, cache_folder(), folder, str, offline=False)


def released(pin: str) -> Path:
    """A released wheel, from the cache or the index."""
    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "fetch.lock"):
        return fetch_pins(installer(cache / "fetch"), parse_pins([pin]).values(), cache)[0]


def append(code: str) -> Edit:
    return lambda text: f"{text}\n{code}\n"


# Like a GPU's kernels, it rounds a little differently each time. It needs os and torch.
NOISE_SOURCE = """
_noise = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "little"))
def _round_differently(module, _args, output):
    if type(module) is torch.nn.Linear:
        size = 1e-7 if output.dtype == torch.float32 else 1e-3  # It tips a few 16-bit values in a hundred.
        return (output.float() * (1 + size * torch.randn(output.shape, generator=_noise))).to(output.dtype)
torch.nn.modules.module.register_module_forward_hook(_round_differently)
"""
ROUNDING_NOISE = append(NOISE_SOURCE)
"""For transformers' trainer.py."""


def replace(old: str, new: str) -> Edit:
    def edit(text: str) -> str:
        if old not in text:
            raise LookupError(f"{old!r} is not in the file, so the fault would not be planted")
        return text.replace(old, new)

    return edit


def delete(_text: str) -> None:
    return None


def write_wheel(path: Path, files: Mapping[str, bytes], *, stale: Mapping[str, bytes] | None = None) -> Path:
    """RECORD is computed from `files`, or for the names in `stale` from those bytes instead."""
    info = next(name.partition("/")[0] for name in files if ".dist-info/" in name)
    contents = {name: data for name, data in files.items() if name != f"{info}/RECORD"}
    rows = [f"{n},{record_hash(io.BytesIO(d))},{len(d)}" for n, d in (contents | dict(stale or {})).items()]
    contents[f"{info}/RECORD"] = os.linesep.join([*rows, f"{info}/RECORD,,", ""]).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in contents.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return path


def plant(wheel: Path, edits: Mapping[str, Edit], folder: Path, *, keep_record: bool = False) -> Path:
    """A copy of the wheel, in `folder`, with the edits made. "METADATA" stands for that file's full name."""
    with zipfile.ZipFile(wheel) as archive:
        original = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
    files = dict(original)
    for short, edit in edits.items():
        name = short if short in files else next(n for n in files if n.endswith(f".dist-info/{short}"))
        if (text := edit(files.pop(name).decode())) is not None:
            files[name] = text.encode()
    return write_wheel(folder / wheel.name, files, stale=original if keep_record else None)


def small_wheel(
    folder: Path,
    name: str,
    sources: Mapping[str, str],
    *,
    version: str = "1.0",
    tag: str = "py3-none-any",
    metadata: str = "",
) -> Path:
    info = f"{name}-{version}.dist-info"
    files = dict(sources) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: benchmarks\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    return write_wheel(
        folder / f"{name}-{version}-{tag}.whl", {n: text.encode() for n, text in files.items()}
    )


def offload_trainer(folder: Path) -> Path:
    source = Path(__file__).with_name("offload_trainer") / "offload_trainer.py"
    sources = {source.name: source.read_text(encoding="utf-8")}
    return small_wheel(folder, "offload_trainer", sources, metadata="Requires-Dist: peft\n")


def small_gpt(folder: Path, version: str = "1.0", edit: Edit = lambda text: text) -> Path:
    source = Path(__file__).with_name("small_gpt") / "small_gpt.py"
    sources = {source.name: edit(source.read_text(encoding="utf-8"))}
    requirements = "Requires-Dist: torch\nRequires-Dist: safetensors\n"
    return small_wheel(folder, "small_gpt", sources, version=version, metadata=requirements)
