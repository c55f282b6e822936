"""python -m benchmarks.record FAULTS_FOLDER HEALTHY_FOLDER TROUBLES_FOLDER

Packs the evidence of the three benchmarks into the archive that the judge's tests read. All of it must be of
the present probe.
"""

import io
import re
import sys
import tarfile
from pathlib import Path

from acceptance.contracts.base import EVIDENCE_FORMAT
from benchmarks.running import is_finished, refuse_other_probes

ARCHIVE = Path(__file__).parents[1] / f"tests/recorded/format-{EVIDENCE_FORMAT}.tar.xz"
_SMALL_WHEEL_BYTES = 20_000
_WORKSPACE = re.compile(r"/[\w./-]*/(runs/[0-9a-f]{16}|environments/[0-9a-f]{24}-\d+)")


def _files(run: Path) -> dict[Path, bytes]:
    """The facts, the config, and a wheel small enough to keep. Paths of the recording machine are dropped."""
    patterns = ("acceptance.yml", "*_script.py", "*.jsonl", "out/**/*.json", "control/out/**/*.json")
    texts = [path for pattern in patterns for path in run.glob(pattern)]
    files = {}
    for path in (path for path in texts if path.name != "verdict.json"):
        text = _WORKSPACE.sub("/workspace", path.read_text()).replace(f"{run}/", "")
        text = text.replace(f"{run.parent}/***/", "")  # A trouble's name is a passed variable, and is masked.
        text = re.sub(r"/[\w./-]*/(candidates|lib/python3\.\d+/(?!site-packages))", r"/\1", text)
        files[path] = text.encode()
    wheels = (path for path in run.glob("dist/*.whl") if path.stat().st_size < _SMALL_WHEEL_BYTES)
    return files | {path: path.read_bytes() for path in wheels}


def main(*folders: Path) -> None:
    runs = {
        f"{kind}/{run.name}": run
        for kind, folder in zip(("faults", "healthy", "troubles"), map(Path.absolute, folders), strict=True)
        for run in folder.iterdir()
        if is_finished(run)
    }
    for folder in folders:
        refuse_other_probes(folder)
    files = {}
    for name, run in runs.items():
        files |= {f"{name}/{path.relative_to(run)}": content for path, content in _files(run).items()}
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
