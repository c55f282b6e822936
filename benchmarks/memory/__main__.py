"""python -m benchmarks.memory growth|adapter FOLDER"""

import json
import re
import sys
from pathlib import Path

from acceptance.planning.tiny import build_tiny_model
from benchmarks.stacks import cases
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import TRAINER_STACK, TRANSFORMERS

HERE = Path(__file__).parent

# Settings of the model, and the adapter's rank. The MLPs carry no adapter.
SIZES = {
    "small": ({"hidden_size": 2048, "intermediate_size": 2048}, "2"),
    "large-model": ({"hidden_size": 2048, "intermediate_size": 32768}, "2"),
    "large-adapter": ({"hidden_size": 2048, "intermediate_size": 64, "num_hidden_layers": 48}, "512"),
}


def script_case(script: str, *more: str) -> dict:
    words = [HERE / script, "{model}", "{output}", *more]
    return {"recipe": "script", "script": words, "offers": ["model"], "depth": "standard"}


def run(folder: Path, chosen: dict) -> None:
    cases.write_config(folder, {"requirements": TRAINER_STACK}, chosen)
    print(f"The run exited with {cases.run(folder, ['--from-index', TRANSFORMERS])}.\n")


def peak_mib(log: str) -> float:
    return int(re.findall(r'"peak_kib": (\d+)', log)[-1]) / 1024


def growth(folder: Path) -> None:
    stack, chosen = BareStack(folder / "bare"), {}
    for name, (settings, rank) in SIZES.items():
        build_tiny_model("llama", folder / name)
        stack.run(HERE / "make_model.py", folder / name, json.dumps(settings))
        chosen[name] = script_case("train.py", rank) | {"model": name, "offers": ["model", "peft"]}
    run(folder, chosen)
    print("| Frozen weights | Adapter | Peak without the probe | Peak with it |\n|---|---|---|---|")
    for name, (_, rank) in SIZES.items():
        bare = peak_mib(stack.run(HERE / "train.py", folder / name, folder / "saved", rank))
        probed = peak_mib((folder / "out/cases" / name / "train/rank-0.log").read_text())
        files = (folder / name / "model.safetensors", folder / "saved/adapter_model.safetensors")
        sizes = (*(path.stat().st_size / 2**20 for path in files), bare, probed)
        print(f"| {' | '.join(f'{size:.0f} MiB' for size in sizes)} |")


def adapter(folder: Path) -> None:
    run(folder, {"many": script_case("many.py")})
    rank = folder / "out/cases/many/train/rank-0.json"
    tensors = json.loads(rank.read_text())["setup"]["adapter_tensors"]
    print(f"With {tensors:,} adapter tensors, the rank file has {rank.stat().st_size:,} bytes.")


if __name__ == "__main__":
    {"growth": growth, "adapter": adapter}[sys.argv[1]](Path(sys.argv[2]).absolute())
