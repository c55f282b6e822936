"""python -m benchmarks.memory FOLDER"""

import json
import re
import sys
from pathlib import Path

from acceptance.planning.tiny import build_tiny_model
from benchmarks.stacks import cases
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import PEFT, TRAINER_STACK

HERE = Path(__file__).parent
ATTENTION, EVERYTHING = r".*\.[qv]_proj", r".*_proj"

# The MLPs grow and carry no adapter, so the adapter is the same in all three.
FROZEN = {
    f"frozen-{inner}": {"hidden_size": 2048, "intermediate_size": inner} for inner in (2048, 8192, 32768)
}
# 1,429 layers of 7 modules with 2 tensors each.
MANY = {"num_hidden_layers": 1429, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}


def peak_mib(log: str) -> float:
    return int(re.findall(r'"peak_kib": (\d+)', log)[-1]) / 1024


def main(folder: Path) -> None:
    stack, chosen = BareStack(folder / "bare"), {}
    for name, settings in {**FROZEN, "many": MANY}.items():
        build_tiny_model("llama", folder / name)
        stack.run(HERE / "make_model.py", folder / name, json.dumps(settings))
        chosen[name] = {
            "recipe": "script",
            "script": [HERE / "train.py", "{model}", "{output}", EVERYTHING if name == "many" else ATTENTION],
            "offers": ["model", "peft"],
            "model": name,
            "depth": "standard",
        }
    cases.write_config(folder, {"requirements": TRAINER_STACK}, chosen)
    print(f"The run exited with {cases.run(folder, ['--from-index', PEFT])}.\n")
    print("| Frozen weights | Peak without the probe | Peak with it | Extra |\n|---|---|---|---|")
    for name in FROZEN:
        bare = peak_mib(stack.run(HERE / "train.py", folder / name, folder / "saved", ATTENTION, ranks=1))
        probed = peak_mib((folder / "out/cases" / name / "train/rank-0.log").read_text())
        size = (folder / name / "model.safetensors").stat().st_size / 2**20
        print(f"| {size:.0f} MiB | {bare:.0f} MiB | {probed:.0f} MiB | {probed - bare:.0f} MiB |")
    rank = folder / "out/cases/many/train/rank-0.json"
    tensors = json.loads(rank.read_text())["setup"]["adapter_tensors"]
    print(f"\nWith {tensors:,} adapter tensors, the rank file has {rank.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
