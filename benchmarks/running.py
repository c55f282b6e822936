"""What the long benchmarks share: shards, resuming, and the refusal of another probe's evidence."""

import argparse
import json
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from acceptance.pipeline.workspace import probe_digest


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdigit() and count.isdigit() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard. Write it like 2/4, counting from 1.")
    return int(number), int(count)


def parse_options(usage: str | None, known: Iterable[str]) -> argparse.Namespace:
    """`names` are those that were given, or else all, less those of other shards."""
    parser = argparse.ArgumentParser(usage=usage)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("names", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shard", type=_shard, default=(1, 1))
    options, every = parser.parse_args(), list(known)
    if unknown := [name for name in options.names if name not in every]:
        parser.error(f"there is no {unknown[0]!r} in the catalog")
    number, count = options.shard
    options.names = (options.names or every)[number - 1 :: count]
    refuse_other_probes(options.folder)
    return options


def is_finished(folder: Path) -> bool:
    """A run that was cancelled has a verdict too."""
    verdict = folder / "out/verdict.json"
    return verdict.exists() and not json.loads(verdict.read_text())["trouble"]


def refuse_other_probes(folder: Path) -> None:
    """A figure from another probe's evidence would not be one of this code."""
    present = probe_digest()
    runs = sorted(folder.glob("**/out/run.json"))
    others = [path.parents[1] for path in runs if json.loads(path.read_text())["probe_sha256"] != present]
    if others:
        sys.exit(
            f"{len(others)} run(s) in {folder} are of another probe, such as {others[0]}. Use a new folder."
        )


def ensure_run(folder: Path, run: Callable[[], object]) -> None:
    """Keeps a finished run, and does one that was cut short again."""
    if is_finished(folder):
        return
    print(f"running {folder}", file=sys.stderr, flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    run()
