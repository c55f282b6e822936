"""`mutate`, and the functions that changed and never ran, on a small library with an earlier release."""

import pytest

from acceptance.storage import sha256_of
from benchmarks.stacks import cases, wheels
from benchmarks.stacks.wheels import TRAINER_STACK
from tests.conftest import read

pytestmark = pytest.mark.live

_SMALL_GPT = ("logits", "torch")
_LOSS = "    return sum(sums) / (wanted[:, 1:] != -100).sum()"
_REWORDED = "    count = (wanted[:, 1:] != -100).sum()\n    return sum(sums) / count * 1.0 + 0 * CHUNK"
_NEVER_RUN = "\n\ndef export(model):\n    return model.state_dict()\n"


def project(folder, edit, **case):
    wheels.small_gpt(folder / "links", "1.0")
    environment = {"requirements": TRAINER_STACK, "find-links": ["links"]}
    cases.write_config(folder, environment, {"a": cases.with_small_gpt(*_SMALL_GPT, **case)})
    return wheels.small_gpt(folder / "dist", "1.1", edit)


def mutate(folder, *words):
    ended = cases.command(folder, "mutate", "--wheel", "dist", "--changed", "--output", "out", *words)
    assert ended.returncode == 0, ended.stdout
    return read(folder / "out/mutants.json"), ended.stdout


def outcomes(document):
    return {one["after"].strip(): one["outcome"] for one in document["mutants"]}


def test_a_stated_objective_catches_what_a_custom_one_misses(tmp_path):
    reworded = wheels.replace(_LOSS, _REWORDED)
    stated, custom = tmp_path / "stated", tmp_path / "custom"
    wheel = project(stated, reworded, depth="standard")
    project(custom, reworded, depth="standard", objective="custom")
    before = sha256_of(wheel)

    first, _ = mutate(stated, "--edits", "2")
    whole, _ = mutate(stated, "--resume")
    assert whole["mutants"][:2] == first["mutants"]
    assert (whole["lines"], len(whole["mutants"]), whole["notes"]) == (2, whole["possible"], [])
    doubled = "return sum(sums) / count * 2.0 + 0 * CHUNK"
    assert outcomes(whole)[doubled] == "caught"
    assert outcomes(whole)["return sum(sums) / count * 1.0 - 0 * CHUNK"] == "inert"
    assert outcomes(whole)["count = wanted[:, 1:] != -100"] == "crashed"

    blind, said = mutate(custom)
    assert outcomes(blind)[doubled] == "missed"
    assert f"+    {doubled}" in said
    assert "'loss' is not judged" in (custom / "out/mutants.md").read_text()

    assert sha256_of(wheel) == before
    gate = cases.command(stated, "gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert gate.returncode != 0
    other_seed = cases.command(
        stated, "mutate", "--wheel", "dist", "--changed", "--output", "out", "--seed=1"
    )
    assert (other_seed.returncode, read(stated / "out/mutants.json")) == (2, whole)


@pytest.mark.parametrize("more", ["", _NEVER_RUN], ids=["all ran", "one never ran"])
def test_changed_functions_must_run_where_that_is_required(tmp_path, more):
    project(tmp_path, lambda text: text.replace(_LOSS, _REWORDED) + more, depth="smoke")
    assert cases.run(tmp_path, ["--wheel", "dist"]) == 0, (tmp_path / "run.log").read_text()
    (changes,) = read(tmp_path / "out/verdict.json")["unexercised"]
    idle = ["small_gpt:export"] if more else []
    assert (changes["since"], changes["changed"], changes["functions"]) == ("1.0", 1 + len(idle), idle)
    assert ("ran in no case: small_gpt:export" in (tmp_path / "run.log").read_text()) == bool(idle)

    with (tmp_path / "acceptance.yml").open("a") as config:
        config.write("    require: ['changes.exercised:small_gpt']\n")
    gate = cases.command(tmp_path, "gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert (gate.returncode, "FAILED changes.exercised" in gate.stdout) == (len(idle), bool(idle)), (
        gate.stdout
    )
