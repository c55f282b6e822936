"""python -m benchmarks.restore FOLDER

Unpacks the recorded evidence of the present format into FOLDER/faults, FOLDER/healthy and FOLDER/troubles.
Each benchmark then runs only what the recording lacks, and refuses it if the probe has changed.
"""

import sys
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.contracts.base import EVIDENCE_FORMAT
from acceptance.storage import read_evidence, write_document
from benchmarks.snapshot import unpack


def main(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty. Name a new folder.")
    for run in unpack(EVIDENCE_FORMAT, folder).glob("*/**/out/run.json"):
        write_document(run.with_name("verdict.json"), judge_run(read_evidence(run.parent)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
