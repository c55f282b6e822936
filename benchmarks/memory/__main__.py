"""python -m benchmarks.memory frozen|adapter FOLDER"""

import json
import re
import sys
from pathlib import Path

from acceptance.planning.tiny import build_tiny_model
from benchmarks.stacks import cases
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import TRAINER_STACK, TRANSFORMERS

HERE = Path(__file__).parent

# The MLPs grow and carry no adapter, so the adapter is the same in all three.
FROZEN = {
    f"frozen-{inner}": {"hidden_size": 2048, "intermediate_size": inner} for inner in (2048, 8192, 32768)
}


def script_case(script: str) -> dict:
    words = [HERE / script, "{model}", "{output}"]
    return {"recipe": "script", "script": words, "offers": ["model"], "depth": "standard"}


def run(folder: Path, chosen: dict) -> None:
    cases.write_config(folder, {"requirements": TRAINER_STACK}, chosen)
    print(f"The run exited with {cases.run(folder, ['--from-index', TRANSFORMERS])}.\n")


def peak_mib(log: str) -> float:
    return int(re.findall(r'"peak_kib": (\d+)', log)[-1]) / 1024


def frozen(folder: Path) -> None:
    stack = BareStack(folder / "bare")
    for name, settings in FROZEN.items():
        build_tiny_model("llama", folder / name)
        stack.run(HERE / "make_model.py", folder / name, json.dumps(settings))
    run(
        folder,
        {name: script_case("train.py") | {"model": name, "offers": ["model", "peft"]} for name in FROZEN},
    )
    print("| Frozen weights | Peak without the probe | Peak with it | Extra |\n|---|---|---|---|")
    for name in FROZEN:
        bare = peak_mib(stack.run(HERE / "train.py", folder / name, folder / "saved"))
        probed = peak_mib((folder / "out/cases" / name / "train/rank-0.log").read_text())
        size = (folder / name / "model.safetensors").stat().st_size / 2**20
        print(f"| {size:.0f} MiB | {bare:.0f} MiB | {probed:.0f} MiB | {probed - bare:.0f} MiB |")


def adapter(folder: Path) -> None:
    run(folder, {"many": script_case("many.py")})
    rank = folder / "out/cases/many/train/rank-0.json"
    tensors = json.loads(rank.read_text())["setup"]["adapter_tensors"]
    print(f"With {tensors:,} adapter tensors, the rank file has {rank.stat().st_size:,} bytes.")


if __name__ == "__main__":
    {"frozen": frozen, "adapter": adapter}[sys.argv[1]](Path(sys.argv[2]).absolute())
