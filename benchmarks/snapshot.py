"""python -m benchmarks.snapshot

Rewrites tests/recorded/statuses-N.txt: the status of every check on the recorded evidence of each format.
"""

import tarfile
import tempfile
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.storage import read_evidence

RECORDED = Path(__file__).parents[1] / "tests/recorded"


def unpack(version: int | str, folder: Path) -> Path:
    with tarfile.open(RECORDED / f"format-{version}.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def statuses(folder: Path) -> list[str]:
    """A line for each run, and for each of its cases."""
    lines = []
    for out in sorted(folder.glob("*/*/out")):
        verdict = judge_run(read_evidence(out))
        for name, judged in (("", verdict), *((f"/{case.name}", case) for case in verdict.cases)):
            by_status: dict[str, list[str]] = {}
            for check in sorted(judged.checks, key=lambda check: (check.status, check.id)):
                by_status.setdefault(check.status, []).append(check.id)
            checks = (f"{status}: {' '.join(ids)}" for status, ids in by_status.items())
            lines.append(" | ".join([f"{out.parent.relative_to(folder)}{name} {judged.status}", *checks]))
    return lines


if __name__ == "__main__":
    for path in RECORDED.glob("format-*.tar.xz"):
        version = path.name.removeprefix("format-").partition(".")[0]
        with tempfile.TemporaryDirectory() as scratch:
            found = statuses(unpack(version, Path(scratch)))
        (RECORDED / f"statuses-{version}.txt").write_text("\n".join(found) + "\n")
