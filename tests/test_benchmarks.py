"""The long benchmarks resume, run in shards, and take no evidence of another probe."""

import json
import sys

import pytest

from acceptance.pipeline.workspace import probe_digest
from benchmarks.running import ensure_run, parse_options
from benchmarks.snapshot import RECORDED

NAMES = ["a", "b", "c", "d", "e"]


def options(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, words)])
    return parse_options(None, NAMES)


def record(folder, probe=None, trouble=None):
    (folder / "out").mkdir(parents=True)
    (folder / "out/run.json").write_text(json.dumps({"probe_sha256": probe or probe_digest()}))
    (folder / "out/verdict.json").write_text(json.dumps({"trouble": trouble}))


def test_the_shards_hold_each_name_once(monkeypatch, tmp_path):
    shards = [options(monkeypatch, tmp_path, "--shard", f"{number}/3").names for number in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == NAMES


def test_evidence_of_another_probe_is_refused(monkeypatch, tmp_path):
    record(tmp_path / "a")
    assert options(monkeypatch, tmp_path).names == NAMES
    record(tmp_path / "a/control", probe="0" * 64)
    with pytest.raises(SystemExit, match="of another probe"):
        options(monkeypatch, tmp_path)


def test_only_what_was_cut_short_runs_again(tmp_path):
    record(tmp_path / "finished")
    record(tmp_path / "cancelled", trouble="Cancelled by SIGTERM.")
    record(tmp_path / "killed")
    (tmp_path / "killed/out/verdict.json").unlink()
    ran = []
    for name in ("finished", "cancelled", "killed", "new"):
        ensure_run(tmp_path / name, lambda name=name: ran.append(name))
    assert (ran, [path.name for path in tmp_path.iterdir()]) == (["cancelled", "killed", "new"], ["finished"])


def test_the_newest_recording_is_of_one_probe(format_5):
    probes = {json.loads(path.read_text())["probe_sha256"] for path in format_5.glob("*/**/out/run.json")}
    assert len(probes) == 1, f"Record {RECORDED} again."
