"""One launch of a case's ranks, from the job file to the published evidence."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acceptance.contracts.evidence import Phase
from acceptance.contracts.launch import Ending, Launch
from acceptance.pipeline.checkpoints import mark_complete, why_not_resumable
from acceptance.scheduling.launchers import Launcher
from acceptance.scheduling.processes import last_lines, ran_out_of_disk, read_end, running
from acceptance.scheduling.signals import shielded
from acceptance.scheduling.supervisor import Supervisor
from acceptance.storage import MAX_DOCUMENT_BYTES, read_phase, write_atomically, write_document

_LOG_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Site:
    """What all launches of a case share."""

    python: Path
    entry: Path
    cwd: Path
    lease: list[str]
    timeout: float
    stall: float
    evidence: Path
    redact: Callable[[str], str]


def _publish_rank_file(source: Path, target: Path, redact: Callable[[str], str]) -> None:
    if source.stat().st_size > MAX_DOCUMENT_BYTES:
        write_atomically(target, json.dumps(f"withheld: above {MAX_DOCUMENT_BYTES >> 20} MiB"))
        return
    text = source.read_text(encoding="utf-8", errors="replace")
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # The judge reports a broken file.
        facts = json.loads(text)
        facts["errors"] = {name: redact(error) for name, error in facts["errors"].items()}
        facts["error"] = facts.get("error") and redact(facts["error"])
        text = json.dumps(facts, separators=(",", ":"))
    write_atomically(target, text + "\n")


def _publish(folder: Path, target: Path, redact: Callable[[str], str]) -> None:
    """Ranks write to scratch, so that what they print is masked before it reaches the output."""
    for source in folder.glob("rank-*.json"):
        _publish_rank_file(source, target / source.name, redact)
    for source in (*folder.glob("*.log"), *folder.glob("rank-*.stack")):
        if source.suffix == ".log" or source.stat().st_size:
            write_atomically(target / source.name, redact(read_end(source, _LOG_BYTES)))


def launch(
    site: Site,
    job: dict[str, Any],
    launcher: Launcher,
    variables: dict[str, str],
    on_stage: Callable[[str], None],
) -> Phase:
    folder, stamp = Path(job["folder"]), job["stamp"]
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
    command = [
        *launcher.command(site.python, stamp["world_size"], folder),
        str(site.entry),
        str(folder / "job.json"),
    ]
    supervisor = Supervisor(folder, stamp["world_size"], site.timeout, site.stall)
    saved, log = Path(job["output"], f"checkpoint-{job['save_step']}"), folder / "launcher.log"
    ending: Ending = "cancelled"
    started, tree, mark = time.monotonic(), None, None
    try:
        with running(command, variables, site.cwd, log) as tree:
            ending = supervisor.watch(tree, on_stage)
            if ending == "interrupted":
                mark = mark_complete(saved, stamp["identity"], job["save_step"])
    finally:
        with shielded():
            record = Launch(
                format=1,
                run_id=stamp["run_id"],
                identity=stamp["identity"],
                phase=stamp["phase"],
                command=command,
                lease=site.lease,
                timeout=site.timeout,
                stall=site.stall,
                seconds=round(time.monotonic() - started, 1),
                ending=ending,
                exit_code=tree.process.returncode if tree else None,
                ranks=supervisor.exits(site.redact),
                log_tail=last_lines(site.redact(read_end(log)), 15),
                checkpoint=mark,
            )
            if ending == "interrupted":
                record.checkpoint_problem = why_not_resumable(saved, stamp["identity"])
            elif record.exit_code and any(
                ran_out_of_disk(read_end(path), folder) for path in folder.glob("*.log")
            ):
                record.trouble = "The disk filled up during the job. Free some space, then run again."
            _publish(folder, site.evidence / stamp["phase"], site.redact)
            write_document(site.evidence / stamp["phase"] / "launch.json", record)
    return read_phase(site.evidence / stamp["phase"])
