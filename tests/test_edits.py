"""The edits that `mutate` draws, and how a launch gets one."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

from acceptance.mutation.drawing import Choice, in_order
from acceptance.mutation.edits import edits_of

SOURCE = '''\
LIMIT = 1 + 2


def loss(logits, mask, scale: int = 3) -> float:
    """Ünïcode, and a 1."""
    logger.info("a", 1 + 1)
    name = "é" + str(scale * 2)  # kept
    if scale > 0 and not mask:
        raise ValueError(1 + 1)
    total = (logits * mask).sum()
    total = total / scale
    return combine(
        total.detach(),
        weight=0.5,
    )
'''
EVERY_LINE = range(1000)


def afters(line, source=SOURCE):
    return {edit.after.strip() for edit in edits_of("f.py", source.encode(), {line})}


@pytest.mark.parametrize(
    ("line", "some"),
    [
        (7, {'name = "é" + str(scale / 2)  # kept', 'name = "é" + str(scale * 3)  # kept'}),
        (8, {"if scale >= 0 and not mask:", "if scale > 0 and mask:", "if not (scale > 0 and (not mask)):"}),
        (10, {"total = (logits * mask).mean()", "total = (logits).sum()"}),
        (11, {"pass", "total = total * scale"}),
        (13, {"total,"}),
        (14, {"", "weight=1.0,"}),
    ],
)
def test_the_slips_of_a_line(line, some):
    assert some <= afters(line)


@pytest.mark.parametrize("line", [1, 4, 5, 6, 9])
def test_what_runs_at_import_or_only_words_a_message_is_left_alone(line):
    assert afters(line) == set()


def test_each_edit_of_a_real_file_changes_its_meaning_and_one_line():
    source = Path(json.decoder.__file__).read_bytes()
    edits = edits_of("decoder.py", source, EVERY_LINE)[::5]
    assert len(edits) > 40
    for edit in filter(lambda edit: edit.is_valid(), edits):
        pairs = zip(source.decode().split("\n"), edit.source.split("\n"), strict=True)
        assert [at for at, (old, new) in enumerate(pairs, 1) if old != new] == [edit.line]
        assert ast.dump(ast.parse(edit.source)) != ast.dump(ast.parse(source))


@pytest.mark.parametrize(
    "saved",
    [
        "\n\ndef f():\n    return 'é', 1\n".replace("\n", "\r\n").encode(),
        "\n\ndef f():\n    return 'é', 1\n".encode("utf-8-sig"),
        "# coding: latin-1\n\x0c\ndef f():\n    return 'é', 1\n".encode("latin-1"),
    ],
    ids=["CRLF", "BOM", "latin-1 and a form feed"],
)
def test_a_file_as_it_was_saved(saved):
    (edit,) = edits_of("f.py", saved, EVERY_LINE)
    names = {}
    exec(compile(edit.source.encode(), "f.py", "exec"), names)
    assert (edit.line, names["f"]()) == (4, ("é", 0))


def test_an_edit_that_changes_a_closure_is_not_tried():
    source = b"def outer(a):\n    def inner(b):\n        return b + a\n"
    valid = {edit.after.strip(): edit.is_valid() for edit in edits_of("f.py", source, {3})}
    assert valid == {"return b - a": True, "return b": False}


def test_the_order_follows_the_seed_and_takes_each_line_once_first():
    edits = edits_of("f.py", SOURCE.encode(), EVERY_LINE)
    lines = {edit.line for edit in edits}
    assert in_order(edits, 1) == in_order(reversed(edits), 1) != in_order(edits, 2)
    assert {edit.line for edit in in_order(edits, 1)[: len(lines)]} == lines


def test_files_are_chosen_by_pattern_or_folder():
    choice = Choice(0, only=("lib/loss", "lib/train*.py"))
    files = ["lib/loss/sft.py", "lib/trainer.py", "lib/losses.py"]
    assert list(map(choice.takes, files)) == [True, True, False]


@pytest.mark.parametrize("earlier", ["", "from packaging.utils import canonicalize_name as held"])
def test_a_launch_runs_the_edit_whether_or_not_the_file_was_imported(tmp_path, earlier):
    import packaging.utils

    installed = Path(packaging.utils.__file__)
    before = installed.read_text()
    (tmp_path / "edited.py").write_text(before.replace(".lower()", ".upper()"))
    program = f"""
{earlier}
from acceptance.probe.editing import apply_edit
apply_edit("packaging/utils.py", {str(tmp_path / "edited.py")!r})
from packaging.utils import canonicalize_name
print(globals().get("held", canonicalize_name)("Name"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "NAME\n"
    assert installed.read_text() == before
