"""Each field of a recorded rank file is deleted in turn. The gate closes, unless it decides nothing."""

import json
import shutil

import pytest

from acceptance.checks.judge import judge_run
from acceptance.storage import UnreadableError, read_evidence, read_phase
from tests.conftest import read

DECIDE_NOTHING = {
    "steps.layer_norms": "drawn in the report",
    "replay.external": "counted in a message",
    "reload.streamed": "says how the reference model was read",
    "layers.parts.adrift": "adds a caveat to a message",
    "layers.parts.forward.rank": "names the rank in a failure",
    "layers.parts.backward.rank": "names the rank in a failure",
    "steps.initial_rate": "only excuses; without it the check is stricter",
    "coverage.no_gradient.all_disturbed": "only excuses",
    "coverage.unmoved.all_disturbed": "only excuses",
}
# The other launches train again for the sake of these alone.
READ_ELSEWHERE = {
    "layers": ("layers",),
    "interrupt": ("saved_state", "steps.grad_digest", "steps.batches_digest", "steps.backward_losses"),
    "resume-1": ("saved_state", "resumed_state", "steps.learning_rate", "steps.batches_digest"),
    "resume-2": ("resumed_state", "final_distance", "trainer", "steps.backward_losses"),
}
MAPPINGS = {"layer_norms", "ran", "exercised", "origins", "losses", "alike", "errors", "sync.layers"}


def fields(value, path=()):
    """Each with what holds it; of a list, in the first item. A null says no more than its absence."""
    if isinstance(value, list) and value:
        yield from fields(value[0], path)
    elif isinstance(value, dict) and not MAPPINGS & {*path[-1:], ".".join(path)}:
        for key, item in list(value.items()):
            if item not in (None, [], {}):
                yield ".".join((*path, key)), value, key
                yield from fields(item, (*path, key))


@pytest.mark.parametrize("phase", ["train", "layers", "reload", "interrupt", "resume-1", "resume-2"])
def test_each_field_of_a_format_that_does_not_count_them(format_1, format_3, tmp_path, phase):
    out = format_3 / "healthy/factory-command-2/out" if phase == "layers" else format_1 / "healthy/ddp/out"
    evidence = read_evidence(out)
    name = evidence.run.cases[0].name
    source = out / "cases" / name / phase / "rank-0.json"
    evidence.run.cases, ranks, facts = (
        evidence.run.cases[:1],
        evidence.cases[name][phase].ranks,
        read(source),
    )
    assert judge_run(evidence).status == "passed"
    opened, tried = set(), 0
    for path, owner, key in fields(facts):
        if not path.startswith(READ_ELSEWHERE.get(phase, "")):
            continue
        value, tried = owner.pop(key), tried + 1
        (tmp_path / source.name).write_text(json.dumps(facts))
        owner[key] = value
        ranks.pop(0, None)
        ranks |= read_phase(tmp_path).ranks
        if judge_run(evidence).status == "passed":
            opened.add(path)
    assert (tried > 10, opened - DECIDE_NOTHING.keys()) == (True, set())


def every_key(value):
    """Each key at any depth, with what holds it. Of a list, those in its first and its last item."""
    if isinstance(value, dict):
        for key, item in list(value.items()):
            yield value, key
            yield from every_key(item)
    elif isinstance(value, list):
        for item in [*value[:1], *value[1:][-1:]]:
            yield from every_key(item)


@pytest.mark.parametrize("name", ["rank-0.json", "launch.json"])
@pytest.mark.parametrize("phase", ["train", "layers", "reload", "resume-1", "resume-2"])
def test_each_field_of_the_newest_format_within_mappings_too(recorded, tmp_path, phase, name):
    out = recorded / "healthy/offload/out"
    evidence, source = read_evidence(out), out / "cases/offload" / phase / name
    evidence.run.cases = [plan for plan in evidence.run.cases if plan.name == "offload"]
    phases, facts = evidence.cases["offload"], read(source)
    whole, statuses = phases[phase], {}
    assert judge_run(evidence).status == "passed"
    for owner, key in every_key(facts):
        value = owner.pop(key)
        (tmp_path / name).write_text(json.dumps(facts))
        owner[key] = value
        damaged = read_phase(tmp_path)
        if name == "launch.json":
            damaged.ranks = whole.ranks
        else:
            damaged.launch = whole.launch
            damaged.ranks |= {rank: other for rank, other in whole.ranks.items() if rank}
        # The same complaint about the same file gives the same verdict.
        if (complaint := (key, *damaged.unreadable)[-1]) not in statuses:
            phases[phase] = damaged
            statuses[complaint] = judge_run(evidence).status
    assert set(statuses.values()) == {"inconclusive"}, statuses


def test_each_field_of_the_newest_run_file(cli, recorded, tmp_path):
    shutil.copytree(recorded / "healthy/offload", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "out/run.json"
    facts, complaints = read(path), set()
    for owner, key in every_key(facts):
        value = owner.pop(key)
        path.write_text(json.dumps(facts))
        owner[key] = value
        with pytest.raises(UnreadableError) as raised:
            read_evidence(path.parent)
        if (complaint := str(raised.value).partition("(")[0]) not in complaints:
            complaints.add(complaint)
            assert cli("gate", "--evidence", "out", "--dist", "dist", "--offline").code == 3
    assert "run.json has lost some of its fields" in complaints


@pytest.mark.parametrize(
    ("phase", "damage"),
    [
        ("train", lambda facts: facts["rows"].pop("misnumbered")),
        ("train", lambda facts: facts["rows"].pop("unterminated")),
        ("train", lambda facts: facts["coverage"].pop("updates")),
        ("train", lambda facts: facts["steps"][2].pop("replicated_digest")),
        ("train", lambda facts: facts["steps"][2].pop("logged_loss")),
        ("train", lambda facts: facts["steps"][2].update(logged_loss=None)),
        ("train", lambda facts: facts.pop("trainer")),
        ("train", lambda facts: facts.update(slope=[])),
        ("reload", lambda facts: facts["reload"].pop("scalings")),
        ("interrupt", lambda facts: facts["saved_state"]["parts"].pop("optimizer exp_avg")),
    ],
)
def test_an_absent_fact_is_inconclusive_and_no_rejection(format_1, tmp_path, phase, damage):
    out = format_1 / "healthy/ddp/out"
    evidence, facts = read_evidence(out), read(out / "cases/llama-3" / phase / "rank-0.json")
    damage(facts)
    (tmp_path / "rank-0.json").write_text(json.dumps(facts))
    evidence.cases["llama-3"][phase].ranks[0] = read_phase(tmp_path).ranks[0]
    assert judge_run(evidence).status == "inconclusive"
