"""python -m benchmarks.troubles FOLDER [TROUBLE ...]

Runs a healthy wheel into each trouble that is not its fault, and then once undisturbed, as `good`.
Prints what each run said. Exits with 1 unless all the troubled ones are inconclusive and name their cause.
"""

import sys
from functools import partial
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.storage import read_evidence
from benchmarks.running import ensure_run, parse_options
from benchmarks.stacks import cases
from benchmarks.stacks.nvml import ScriptedGpus
from benchmarks.stacks.wheels import LLAMAFACTORY_STACK, TRAINER_STACK, small_wheel

GOOD = "good"
TROUBLES = {
    "probe-out-of-memory": ("in the probe's own work", "can't allocate memory", "more free memory"),
    "probe-killed": ("Rank 1 died of SIGKILL in the probe's own work", "Run again"),
    "probe-fails-while-recording": ("in the probe's own work", "can't allocate memory", "Run again"),
    "silent-load": ("still loading, and silent", "Raise 'stall'"),
    "killed-while-loading": ("Rank 1 got SIGKILL while loading", "Run again"),
    "model-too-large": ("ran out of the host's memory while loading", "more free memory"),
    "gpu-too-small": ("did not fit in its GPUs' memory", "larger GPUs"),
    "slow-host": ("still making progress", "Raise 'timeout'"),
    "no-compiler": ("needs a C compiler", "Install gcc"),
    "shared-memory-full": ("/dev/shm is full", "remount it larger"),
    "old-driver": ("(470.256.02) is too old", "Update the driver"),
    "gpu-lost": ("GPU-stand-in-1 was lost", "Reset it"),
    "gpu-does-not-start": ("torch alone fails there too", "Mend the host"),
    "slow-compiler": ("was compiling its first kernels", "Raise 'stall'"),
    "hub-kernels-off": ("asks for use_kernels", "USE_HUB_KERNELS"),
}
"""Each with the cause and the cure that its message must hold."""
ON_GPUS = ("old-driver", "gpu-lost", "gpu-too-small", "gpu-does-not-start")
_WITH_CUDA = [LLAMAFACTORY_STACK[0], *TRAINER_STACK[1:]]


def run(name: str, folder: Path) -> None:
    source = Path(cases.__file__).with_name("mishaps.py")
    small_wheel(
        folder / "dist", "mishaps", {source.name: source.read_text()}, metadata="Requires-Dist: torch\n"
    )
    script = folder / "train.py"
    script.write_text(f"import mishaps\n\nmishaps.arrange()\n{Path(cases.FSDP2['script'][0]).read_text()}")
    case = cases.FSDP2 | {"script": [script], "depth": "standard"}
    variables = {} if name in (GOOD, "old-driver", "gpu-does-not-start") else {"MISHAP": name}
    if name in ON_GPUS:
        case["device"] = "cuda"
        variables |= ScriptedGpus(folder, "ii", old_driver=name == "old-driver").variables
    if name == "slow-host":
        case["timeout"] = "60s"
    if name in ("silent-load", "slow-compiler"):
        case["stall"] = "30s"
    environment = {"requirements": _WITH_CUDA, "pass-env": ["MISHAP", "STAND_IN_GPUS"]}
    cases.write_config(folder, environment, {"a": case})
    cases.run(folder, ["--wheel", "dist"], variables)


def outcome(folder: Path) -> tuple[str, str]:
    """The status, and what the first check that did not pass says."""
    verdict = judge_run(read_evidence(folder / "out"))
    unsettled = (check for check in verdict.cases[0].checks if check.status in ("failed", "not-run"))
    return verdict.status, next((check.message for check in unsettled), "")


def main() -> int:
    options, wrong = parse_options(__doc__, [*TROUBLES, GOOD]), []
    for name in options.names:
        place = options.folder / name
        ensure_run(place, partial(run, name, place))
        status, message = outcome(place)
        print(f"{name}: {status}. {message}", flush=True)
        expected = "passed" if name == GOOD else "inconclusive"
        wrong.append(status != expected or not all(words in message for words in TROUBLES.get(name, ())))
    return any(wrong)


if __name__ == "__main__":
    sys.exit(main())
