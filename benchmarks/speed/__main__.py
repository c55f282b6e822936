"""python -m benchmarks.speed [--rounds 3] [controller | real [SHAPE ...] | pip uv bare smoke standard full]

With no names, runs each of the six ways. Leave the machine idle. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from acceptance.cache import cache_folder
from benchmarks.speed import controller, real, verdicts


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cache_folder().mkdir(parents=True, exist_ok=True)
    # On the cache's own disk, where plain uv can make its hard links.
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        if options.names == ["controller"]:
            return not controller.measure(Path(folder))
        if options.names[:1] == ["real"]:
            return not real.measure(Path(folder), options.rounds, options.names[1:])
        return not verdicts.measure(Path(folder), options.rounds, options.names)


if __name__ == "__main__":
    sys.exit(main())
