"""The gate beside the bare job, on a model with a real vocabulary, long rows and a large adapter."""

import json
import random
import shutil
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from acceptance.cache import cache_folder
from acceptance.contracts.config import Case
from acceptance.contracts.plan import LAYERS
from acceptance.planning.arguments import lora_arguments, trainer_arguments
from acceptance.planning.data_file import as_json_lines
from acceptance.planning.tiny import build_tiny_model
from acceptance.storage import read_evidence
from benchmarks.speed.gauge import Cost, gauged
from benchmarks.stacks import cases
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import PEFT, TRAINER_STACK, TRL, append, plant, released

HERE = Path(__file__).parent
TARGETS = {"smoke": 1.25, "standard": 1.5, "full": 2.5}
MOST_MEMORY, MOST_GROWTH = 1.05, 12
SIZES = {
    "vocab_size": 151_936,
    "hidden_size": 256,
    "head_dim": 64,
    "intermediate_size": 768,
    "moe_intermediate_size": 256,
    "max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class Shape:
    family: str = "qwen3"
    tokens: int = 300
    rows: int = 10
    rank: int = 64
    depths: tuple[str, ...] = tuple(TARGETS)
    script_steps: int = 0
    """If set, a script trains with TRL's SFTTrainer, for that many steps."""


_ONCE = Shape(depths=("standard",))
SHAPES = {
    "dense": Shape(),
    "moe": Shape("qwen3-moe"),
    "script": replace(_ONCE, script_steps=2),
    "tokens-x10": replace(_ONCE, tokens=3000),
    "rows-x10": replace(_ONCE, rows=100),
    "adapter-x10": replace(_ONCE, rank=640),
}


def _rows(shape: Shape) -> list[dict]:
    """A byte is a token. A third of each row is its prompt."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=4)) for _ in range(200)]

    def turn(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(words, k=tokens // 5))}

    lengths = {"user": shape.tokens // 3, "assistant": 2 * shape.tokens // 3}
    return [{"messages": [turn(*one) for one in lengths.items()]} for _ in range(shape.rows)]


class Bench:
    def __init__(self, folder: Path) -> None:
        self._folder, self._scratch, self._stack = (
            folder,
            folder / "scratch",
            BareStack(folder / "bare", [*TRAINER_STACK, TRL]),
        )

    def case(self, shape: Shape, depth: str) -> dict:
        if not (model := self._folder / shape.family).exists():
            build_tiny_model(shape.family, model)
            self._stack.run(HERE.parent / "memory/make_model.py", model, json.dumps(SIZES))
        (data := self._folder / "rows.jsonl").write_text(as_json_lines(_rows(shape)))
        lora = {"r": shape.rank, "lora_alpha": shape.rank}
        keys = {"model": str(model), "data": str(data), "device": "cpu", "depth": depth, "lora": lora}
        if not shape.script_steps:
            return keys
        args = {"max_steps": shape.script_steps}
        return cases.with_trl("completion", supervise="last-answer", args=args) | keys

    def _empty_scratch(self) -> Path:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        return self._scratch

    def bare(self, keys: dict) -> Cost:
        case, scratch = Case.model_validate(keys), self._empty_scratch()
        job = {key: keys[key] for key in ("model", "data", "device")}
        job |= {"stamp": {"world_size": 1}, "recipe": case.recipe, "script": case.script or []}
        job |= {"script_file": case.script and case.script[0]}
        job |= {"args": trainer_arguments("bare", case), "lora": lora_arguments(case)}
        job |= dict.fromkeys(("holdout", "output", "folder", "kept"), str(scratch))
        (scratch / "job.json").write_text(json.dumps(job))
        words, variables = (
            (HERE / "bare_trainer.py", scratch / "job.json"),
            {"PYTHONPATH": str(HERE.parents[1])},
        )
        return gauged(lambda: self._stack.run(*words, ranks=1, variables=variables), scratch)

    def gate(self, keys: dict) -> Cost:
        scratch = self._empty_scratch()
        wheel = plant(released(PEFT), {"peft/__init__.py": append(f"BUILD = {time.time_ns()}")}, scratch)
        cases.write_config(scratch, {"requirements": [*TRAINER_STACK, TRL]}, {"a": keys})

        def run() -> None:
            code = cases.run(scratch, ["--wheel", wheel], {"PYTHONDONTWRITEBYTECODE": ""})
            assert not code, (scratch / "run.log").read_text()

        cost = gauged(run, cache_folder() / "runs")
        launches = {
            name: one.launch.seconds for name, one in read_evidence(scratch / "out").cases["a"].items()
        }
        print(f"{keys['depth']}: {cost.seconds:.1f} s, {launches}", file=sys.stderr)
        return replace(cost, held=sum(seconds for name, seconds in launches.items() if name != LAYERS))


def _median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*(vars(cost).values() for cost in costs), strict=True)))


def _medians(bench: Bench, shape: Shape, rounds: int) -> dict[str, tuple[Cost, Cost]]:
    """Of the bare job and the gate, by depth. They take turns, since a machine's speed drifts."""
    costs: dict[str, list[tuple[Cost, Cost]]] = {depth: [] for depth in shape.depths}
    for _ in range(rounds):
        bares: dict[bool, Cost] = {}
        for depth in shape.depths:
            keys, is_smoke = bench.case(shape, depth), depth == "smoke"
            bares[is_smoke] = bares.get(is_smoke) or bench.bare(keys)
            costs[depth].append((bares[is_smoke], bench.gate(keys)))
    return {
        depth: (_median([bare for bare, _ in pairs]), _median([gate for _, gate in pairs]))
        for depth, pairs in costs.items()
    }


def measure(folder: Path, rounds: int, names: list[str]) -> bool:
    """One run of each kind warms the caches, and is not counted."""
    bench, met, added = Bench(folder), True, {}
    for way in (bench.bare, bench.gate):
        way(bench.case(SHAPES["dense"], "smoke"))
    print("| Shape | Depth | Bare job | Gate | Times | Devices held | Peak memory, times | Scratch |")
    print("|---|---|---|---|---|---|---|---|")
    for name in names or SHAPES:
        for depth, (bare, gate) in _medians(bench, SHAPES[name], rounds).items():
            times, memory, added[name, depth] = (
                gate.seconds / bare.seconds,
                gate.peak / bare.peak,
                gate.seconds - bare.seconds,
            )
            met &= times <= TARGETS[depth] and memory <= MOST_MEMORY
            print(
                f"| {name} | {depth} | {bare.seconds:.1f} s | {gate.seconds:.1f} s | {times:.2f} | "
                f"{gate.held:.1f} s | {gate.peak / 2**20:.0f} MiB, {memory:.2f} | "
                f"{gate.scratch / 2**20:.0f} MiB |",
                flush=True,
            )
    for (name, depth), seconds in added.items():
        if name.endswith("x10") and (base := added.get(("dense", depth))):
            print(f"{name}: the gate adds {seconds / base:.1f} times what it adds to dense.")
            met &= seconds <= MOST_GROWTH * base
    return met
