import re
from pathlib import Path

import jsonschema
import pytest

from acceptance.checks.catalog import CASE_CHECKS, TOLERANCES
from acceptance.checks.judge import judge_run
from acceptance.contracts import catalog
from acceptance.contracts.schemas import DOCUMENTS
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.planning.yaml_file import read_yaml
from acceptance.storage import read_evidence
from tests.conftest import read

ROOT = Path(__file__).parents[1]


def validator(document):
    return jsonschema.Draft202012Validator(read(ROOT / f"contracts/{document}.schema.json"))


@pytest.mark.parametrize("document", DOCUMENTS)
def test_published_schemas_have_not_drifted(cli, document):
    assert cli("schema", document).text == (ROOT / f"contracts/{document}.schema.json").read_text(), (
        "make schemas"
    )


@pytest.mark.parametrize("run", ["healthy/fsdp2", "faults/nan-on-rank-1", "faults/hangs-after-training"])
def test_real_evidence_meets_the_schemas(recorded, run):
    out = recorded / run / "out"
    for document, pattern in (("run", "run.json"), ("launch", "launch.json"), ("rank", "rank-*.json")):
        paths = list(out.rglob(pattern))
        assert paths
        for path in paths:
            validator(document).validate(read(path))
    (out / "verdict.json").write_text(judge_run(read_evidence(out)).model_dump_json())
    assert "NaN," not in (out / "verdict.json").read_text()
    validator("verdict").validate(read(out / "verdict.json"))


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("examples/*/acceptance.yml")), ROOT / "acceptance/pipeline/demo.yml"],
    ids=lambda path: path.parent.name,
)
def test_examples_are_valid(path):
    validator("config").validate(read_yaml(path, "config"))
    config = load_config(path)
    assert all(plan_case(name, case, config).rows for name, case in config.select().items())


def test_the_config_schema_is_closed():
    assert not validator("config").is_valid({"cases": {"a": {"model": "m", "rank": 2}}})


def test_every_check_is_implemented_and_documented():
    entries = re.split(r"^### `(.*)`$", (ROOT / "docs/checks.md").read_text(), flags=re.MULTILINE)
    documented = dict(zip(entries[1::2], entries[2::2], strict=True))
    assert set(documented) == {
        *catalog.RUN_CHECKS,
        catalog.CHANGES_EXERCISED,
        *catalog.GATE_CHECKS,
        *CASE_CHECKS,
    }
    sections = re.split(r"^## (?:Depth `)?([\w -]+)`?$", (ROOT / "docs/checks.md").read_text(), flags=re.M)
    for name, depth in CASE_CHECKS.items():
        assert f"### `{name}`" in sections[[title.lower() for title in sections].index(depth) + 1]
    for text in documented.values():
        assert re.findall(r"^- \*\*(.*?):\*\*", text, re.MULTILINE) == ["Proves", "Misses", "If it fails"]


def test_the_documented_tolerances_are_the_real_ones():
    rows = re.findall(
        r"^\| (`[\w.`, ]+`) \|[^|]*\| (\S+) \| (\S+) \| (\S+) \|$",
        (ROOT / "docs/tolerances.md").read_text(),
        re.M,
    )
    documented = {
        name: dict(zip(("fp32", "fp16", "bf16"), map(float, limits), strict=True))
        for names, *limits in rows
        for name in re.findall(r"`(.+?)`", names)
    }
    assert {name: documented[name] for name in TOLERANCES} == TOLERANCES
