"""python -m benchmarks.families [--jobs N] [--images] FOLDER [MODEL_TYPE ...]

Runs `tiny:MODEL_TYPE` at standard depth with the trainer recipe's defaults, and prints each one that does
not pass. Those that already have evidence in FOLDER are judged again and not rerun. Exits with 1 if fewer
than 80% pass, or if one is rejected that is not a known upstream fault. With --images it takes
the image-text types, for whose share there is no target.
"""

import argparse
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.contracts.verdict import CaseVerdict
from acceptance.storage import read_evidence
from benchmarks.families.upstream import FAULTS
from benchmarks.stacks import cases, wheels

_AT_ONCE = 26


def every_family(images: bool) -> list[str]:
    with zipfile.ZipFile(wheels.released(wheels.TRANSFORMERS)) as wheel:
        source = wheel.read("transformers/models/auto/modeling_auto.py").decode()
    kind = "IMAGE_TEXT_TO_TEXT" if images else "CAUSAL_LM"
    mapping = source.partition(f"\nMODEL_FOR_{kind}_MAPPING_NAMES = ")[2].partition("\n)\n")[0]
    return re.findall(r'\(\s*"([\w-]+)",', mapping)


def _run(folder: Path, kinds: list[str], images: bool) -> None:
    keys = {"depth": "standard", "same-as": "none"} | ({"data": "builtin:images"} if images else {})
    chosen = {kind: {"model": f"tiny:{kind}"} | keys for kind in kinds}
    cases.write_config(folder, {"requirements": wheels.TRAINER_STACK}, chosen)
    words = [*wheels.COMMAND, "run", "--wheel", wheels.released(wheels.PEFT), "--output", "out"]
    with (folder / "run.log").open("w") as log:
        subprocess.run(words, cwd=folder, stdout=log, stderr=log, check=False)


def _verdicts(folder: Path) -> dict[str, CaseVerdict]:
    """The latest of each family."""
    runs = (
        path.parent for path in sorted(folder.glob("*/out/verdict.json"), key=lambda p: p.stat().st_mtime)
    )
    return {case.name: case for run in runs for case in judge_run(read_evidence(run)).cases}


def _cause(verdict: CaseVerdict) -> str:
    status = "failed" if verdict.status == "rejected" else "not-run"
    return next(f"{check.id}: {check.message}" for check in verdict.checks if check.status == status)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--images", action="store_true")
    options = parser.parse_args()
    kinds = options.kinds or every_family(options.images)
    due = sorted(set(kinds) - _verdicts(options.folder).keys())
    groups = [due[at : at + _AT_ONCE] for at in range(0, len(due), _AT_ONCE)]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda group: _run(options.folder / group[0], group, options.images), groups))
    verdicts = _verdicts(options.folder)
    others = {kind: verdicts[kind] for kind in kinds if verdicts[kind].status != "passed"}
    for kind, verdict in others.items():
        print(f"{kind}: {verdict.status}: {_cause(verdict)}")
    wrong = [kind for kind, verdict in others.items() if verdict.status == "rejected" and kind not in FAULTS]
    print(f"\n{len(kinds) - len(others)} of {len(kinds)} passed. Wrongly rejected: {wrong or 'none'}.")
    return bool(wrong) or (len(others) > 0.2 * len(kinds) and not options.images)


if __name__ == "__main__":
    sys.exit(main())
