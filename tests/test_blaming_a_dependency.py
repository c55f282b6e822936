"""`blame`, with real installs and runs of a small server."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests.small_server import case, command, server_wheel

NAMES = ("first", "harmless", "second")
CANDIDATE = ("--wheel", "dist", "--offline")


def release(folder, version):
    sources = {name: {f"{name}.py": f"version = {version}"} for name in NAMES}
    return [small_wheel(folder / "links", name, sources[name], version=f"{version}.0") for name in NAMES]


def blamed(folder, broken, environment=None, install=lambda _wheels: None):
    """What `blame` says, after a pass with the first releases and a failure with the second."""
    server_wheel(folder, f"import first, second; {broken}", NAMES)
    write_config(folder, {"find-links": ["links"], **(environment or {})}, {"a": case()})
    for version, output in ((1, "passed"), (2, "failed")):
        install(release(folder, version))
        result = command(folder, "run", *CANDIDATE, "--output", output)
        assert result.returncode == version - 1, result.stdout
    result = command(folder, "blame", *CANDIDATE, "--evidence", "failed", "--against", "passed")
    return result.returncode, " ".join(result.stdout.split())


@pytest.mark.slow
def test_two_that_fail_only_together_are_both_named(tmp_path):
    code, text = blamed(tmp_path, "return first.version == second.version == 2")
    assert (code, "first 1.0 -> 2.0 and second 1.0 -> 2.0 make it fail serve.answer" in text) == (0, True), (
        text
    )


def test_a_failure_that_does_not_repeat_names_nobody(tmp_path):
    starts = tmp_path / "starts"
    count = f"open({str(starts)!r}, 'a').write('x'); starts = os.path.getsize({str(starts)!r})"
    code, text = blamed(tmp_path, f"{count}; return starts in (2, 4)")
    assert (code, "both passed and failed with the same versions" in text) == (1, True), text


def test_an_inherited_package_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "base"], check=True)

    def install(wheels):
        words = [find_uv_bin(), "pip", "install", "-q", "--no-cache", "--python", tmp_path / "base"]
        subprocess.run([*words, *wheels], check=True)

    code, text = blamed(tmp_path, "return second.version == 2", {"inherit": "base/bin/python"}, install)
    assert (code, "a: second 1.0 -> 2.0 makes it fail" in text) == (0, True), text
