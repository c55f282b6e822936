"""Which functions differ from the last release's. tests/live/test_mutate.py has whether they ran."""

import pytest

from acceptance.environment.changes import changed_functions, changed_lines
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel

BEFORE = '''\
class Loss:
    @staticmethod
    def mean(values: list) -> float:
        """Averages."""
        return sum(values) / len(values)

    def scaled(self):
        def inner(value):
            return 2 * value
        return inner
'''


def wheels(folder, files):
    return small_wheel(folder / "new", "lib", files), small_wheel(folder, "lib", {"lib/__init__.py": BEFORE})


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("/ len", "// len", [("lib:Loss.mean", 2)]),
        ("@staticmethod", "@classmethod", [("lib:Loss.mean", 2)]),
        ("2 * value", "3 * value", [("lib:Loss.scaled.inner", 8)]),
        ("def scaled(self)", "def scaled(self, by=2)", [("lib:Loss.scaled", 7)]),
        ("class Loss:", "async def new():\n    return 1\nclass Loss:", [("lib:new", 1)]),
        ("class Loss:", "def abstract():\n    raise NotImplementedError\nclass Loss:", []),
        ("return sum(values) / len(values)", "pass", [("lib:Loss.mean", 2)]),
        ("Averages.", "The mean.", []),
        (": list) -> float", ": tuple) -> int", []),
        ("sum(values) / ", "sum( values )/", []),
        ("\n", "\r\n", []),
    ],
)
def test_only_what_can_behave_otherwise_counts(tmp_path, old, new, changed):
    functions, unread = changed_functions(*wheels(tmp_path, {"lib/__init__.py": BEFORE.replace(old, new)}))
    assert ([(one.full_name, one.line) for one in functions], unread) == (changed, [])


def test_a_file_that_cannot_be_parsed_is_named(tmp_path):
    assert changed_functions(*wheels(tmp_path, {"lib/template.py": "def {{name}}"})) == (
        [],
        ["lib/template.py"],
    )


def test_changed_lines(tmp_path):
    files = {"lib/__init__.py": "import os\n" + BEFORE.replace("2 *", "3 *"), "lib/new.py": "a = 1\n"}
    assert changed_lines(*wheels(tmp_path, files)) == {"lib/__init__.py": {1, 10}, "lib/new.py": {1}}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("changes.exercised:lib/loss.py", "is no module's name"),
        ("changes.exercized", "changes.exercised"),
        ("changes.exercised:lib.los", "no candidate has the module lib.los"),
    ],
)
def test_a_requirement_that_could_never_fail_is_refused(cli, tmp_path, entry, message):
    write_config(tmp_path, {}, {"a": {"require": [entry]}})
    small_wheel(tmp_path / "dist", "lib", {"lib/loss.py": BEFORE})
    result = cli("run", "--wheel", "dist", "--offline")
    assert (result.code, message in result.text) == (2, True), result.text
