"""Small configs that would be costly to take at their word. Each command runs under a cap on its memory."""

import resource
import subprocess

import pytest

from benchmarks.stacks.wheels import COMMAND

CASE = "cases:\n  a:\n    model: tiny:llama\n    args:\n"
LEVELS = ", ".join(
    ["&a0 [x]", *(f"&a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 10))]
)
CONFIGS = {
    "aliases under a text key": (f"      save_strategy: [{LEVELS}]", "more than 100,000 values"),
    "an alias of itself": ("      save_strategy: &a [*a]", "more than 100,000 values"),
    "aliases of a long text": (f"      a: [&a {'x' * 500_000}{', *a' * 20_000}]", "more than 4 MiB"),
    "a huge batch": ("      per_device_train_batch_size: 100000000", "more than 10,000 rows"),
    "a huge accumulation": ("      gradient_accumulation_steps: 100000000", "more than 10,000 rows"),
    "a long number": (f"      seed: {'7' * 100_000}", "over 2,000 digits"),
    "a long number in base 60": (f"      seed: 1{':1' * 100_000}", "over 2,000 digits"),
}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))


@pytest.mark.parametrize("name", CONFIGS)
def test_it_is_refused(tmp_path, name):
    text, message = CONFIGS[name]
    (tmp_path / "acceptance.yml").write_text(f"{CASE}{text}\n")
    for words in (["plan"], ["gate", "--evidence", ".", "--dist", ".", "--offline"]):
        result = subprocess.run(
            [*COMMAND, *words],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            preexec_fn=cap_memory,
            timeout=300,
        )
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr[:500]


def test_a_read_only_mount_needs_a_container(cli, tmp_path):
    (tmp_path / "acceptance.yml").write_text(
        "environment: {mounts: ['.:data:ro']}\ncases: {a: {model: 'tiny:llama'}}"
    )
    result = cli("plan")
    assert (result.code, "only a container keeps a job from writing" in result.text) == (2, True)
