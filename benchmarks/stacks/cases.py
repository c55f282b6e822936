"""Cases for the example scripts, and a way to run any case."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarks.stacks.wheels import COMMAND

_ROOT = Path(__file__).parents[2]
_EVERYTHING = ["model", "data", "peft", "shuffle", "resume"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

FACTORY = {"recipe": "llamafactory"}
FSDP2 = {
    "recipe": "script",
    "script": [str(_ROOT / "examples/fsdp2/train.py")],
    "offers": _EVERYTHING,
    "sharding": "fsdp2",
    "ranks": 2,
}
ACCELERATE_FSDP2 = {
    "distributed_type": "FSDP",
    "fsdp_config": {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_state_dict_type": "FULL_STATE_DICT",
        "fsdp_reshard_after_forward": True,
    },
}
SFT_TRAINER = {
    "recipe": "script",
    "script": [str(_ROOT / "examples/trl/train.py"), "--model={model}", "--data={data}", "--output={output}"],
    "offers": _EVERYTHING,
}
OFFLOAD = {
    "recipe": "script",
    "script": [str(_ROOT / "benchmarks/stacks/offload_trainer/train.py")],
    "offers": _EVERYTHING,
    "ranks": 2,
}
QLORA = {
    "recipe": "script",
    "script": [str(_ROOT / "benchmarks/stacks/qlora.py"), "{model}", "{data}", "{output}"],
}
_API = (
    "env API_HOST={host} API_PORT={port} llamafactory-cli api --model_name_or_path {model} "
    "--template smollm2 --infer_dtype float32"
)
SERVER = {"recipe": "serve", "model": SMOL, "serve": {"command": _API, "request": {"do_sample": False}}}


def _script(name: str, *words: str) -> dict[str, Any]:
    path = _ROOT / f"benchmarks/stacks/scripts/{name}.py"
    return {"recipe": "script", "script": [str(path), *words], "offers": [*_EVERYTHING, "chat"]}


def with_trainer(*variant: str, **keys: Any) -> dict[str, Any]:
    return _script("with_trainer", *variant) | keys


def with_compile(what: str, dropout: float = 0.0, **keys: Any) -> dict[str, Any]:
    """Each step takes all four rows, so that there is one shape to compile."""
    lora = {"r": 8, "lora_alpha": 24, "target_modules": ["q_proj", "up_proj"], "lora_dropout": dropout}
    own = {"offers": ["model", "data", "peft", "chat"], "depth": "standard", "rows": 4, "lora": lora}
    args = split(4, 1, num_train_epochs=3, max_grad_norm=0)["args"]
    return _script("with_compile", what) | own | {"args": args} | keys


def sharded_qlora(ranks: int = 2, **keys: Any) -> dict[str, Any]:
    args = split(2, 1, num_train_epochs=3, max_grad_norm=0, quantization_bit=4)["args"]
    own = {"offers": ["model", "data", "peft", "chat"], "objective": "batch-mean", "sharding": "fsdp2"}
    return _script("with_sharded_qlora") | own | {"ranks": ranks, "rows": 2 * ranks, "args": args} | keys


def with_trl(*form: str, **keys: Any) -> dict[str, Any]:
    return _script("with_trl", *form) | keys


def pretraining(**keys: Any) -> dict[str, Any]:
    """LLaMA-Factory's transformers counts each sequence's first label, which nothing predicts."""
    known = dict.fromkeys(("loss.replay", "grad.replay", "loss.judged"), "A known fault of this transformers")
    return (
        FACTORY
        | {"waive": known, "same-as": "none"}
        | keys
        | {"args": {"stage": "pt", "cutoff_len": 128} | keys.get("args", {})}
    )


def split_by_trl(strategy: str, **keys: Any) -> dict[str, Any]:
    args = {"packing": True, "packing_strategy": strategy, "max_length": 96}
    return with_trl("text", data="builtin:text", args=args, **keys)


def on_rollouts(objective: str, *rewards: str, ranks: int = 1, **args: Any) -> dict[str, Any]:
    """TRL's GRPO or RLOO, with functions of the script as its rewards, or else with the built-in one."""
    named = {"reward": list(rewards)} if rewards else {}
    return with_trl(objective, *rewards, objective=objective, ranks=ranks, args=args, **named)


def with_own_policy(objective: str, *habits: str, **keys: Any) -> dict[str, Any]:
    own = {"objective": objective, "offers": ["model", "data", "peft"], "depth": "standard"}
    return _script("with_own_policy", objective, *habits) | own | keys


def with_optimizer(name: str, *words: str, **keys: Any) -> dict[str, Any]:
    return _script("with_optimizer", name, *words) | {"depth": "standard", "supervise": "last-answer"} | keys


def distillation(**keys: Any) -> dict[str, Any]:
    losses = _ROOT / "examples/distillation/losses.py"
    return example("distillation", "distil", **keys) | {"reference-loss": f"{losses}:distillation"}


def with_lightning(variant: str, **keys: Any) -> dict[str, Any]:
    offers = ["model", "data", "shuffle"] if variant == "forward" else ["model", "data", "shuffle", "peft"]
    return _script("with_lightning", variant) | {"objective": "batch-mean", "offers": offers} | keys


def with_litgpt(**keys: Any) -> dict[str, Any]:
    own = {"objective": "batch-mean", "offers": ["model", "data", "shuffle"], "depth": "standard"}
    return _script("with_litgpt") | own | keys


def with_small_gpt(*words: str, **keys: Any) -> dict[str, Any]:
    return _script("with_small_gpt", *words) | {"objective": "batch-mean", "offers": ["data"]} | keys


def with_head(kind: str, model: str, **keys: Any) -> dict[str, Any]:
    return _script("with_heads", kind) | {"model": model, "offers": ["model", "data", "peft"]} | keys


def with_sentence_transformers(**keys: Any) -> dict[str, Any]:
    own = {
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "trains": "all",
        "offers": ["model", "data", "peft"],
    }
    own |= {"args": {"learning_rate": 2e-5}, "waive": {"loss.judged": "There is no formula for this loss"}}
    return _script("with_sentence_transformers") | own | keys


def example(folder: str, name: str, **keys: Any) -> dict[str, Any]:
    """A case of one of the shipped configs."""
    case = yaml.safe_load((_ROOT / f"examples/{folder}/acceptance.yml").read_text())["cases"][name]
    words = case["script"].split()
    script = [str(_ROOT / "examples" / folder / word) if word.endswith(".py") else word for word in words]
    return case | {"script": script} | keys | {"args": case.get("args", {}) | keys.get("args", {})}


def split(size: int, accumulation: int, ranks: int = 1, **args: Any) -> dict[str, Any]:
    """How a step's rows are dealt out."""
    batch = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    return {"ranks": ranks, "args": batch | args}


def zero(stage: int) -> dict[str, Any]:
    """A DeepSpeed config. Without the threshold, ZeRO-3 would leave all of a tiny model's tensors whole."""
    own = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    sizes = {"reduce_bucket_size": 100_000} | (own if stage == 3 else {"allgather_bucket_size": 100_000})
    names = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return dict.fromkeys(names, "auto") | {"zero_optimization": {"stage": stage} | sizes}


def zero_in(dtype: str, stage: int) -> dict[str, Any]:
    return {"ranks": 2, "args": {dtype: True, "deepspeed": zero(stage) | {dtype: {"enabled": True}}}}


def serving_adapter_of(case: str) -> dict[str, Any]:
    command = f"{_API} --adapter_name_or_path {{adapter}}"
    return SERVER | {"serve": SERVER["serve"] | {"command": command, "adapter": case}}


def write_config(
    folder: Path, environment: Mapping[str, Any], cases: Mapping[str, Mapping[str, Any]]
) -> Path:
    """Each case trains tiny:llama on the CPU unless it says otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    complete = {name: {"model": "tiny:llama", "device": "cpu"} | dict(case) for name, case in cases.items()}
    for name, case in complete.items():
        # A copy beside the config keeps the evidence free of the checkout's path.
        if str(case.get("script", [""])[0]).endswith(".py"):
            source, *words = case["script"]
            case["script"] = [Path(shutil.copy(source, folder / f"{name}_script.py")).name, *words]
        elif isinstance(case.get("script"), list):
            is_file = [word.endswith(".py") and Path(word).is_absolute() for word in case["script"]]
            pairs = zip(case["script"], is_file, strict=True)
            case["script"] = [
                Path(shutil.copy(word, folder)).name if copied else word for word, copied in pairs
            ]
        if "reward" in case:
            case["reward"] = [f"{name}_script.py:{function}" for function in case["reward"]]
        if "reference-loss" in case:
            source, _, function = case["reference-loss"].rpartition(":")
            case["reference-loss"] = (
                f"{Path(shutil.copy(source, folder / f'{name}_loss_script.py')).name}:{function}"
            )
        if isinstance(case.get("data"), list):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in case["data"]))
            case["data"] = f"{name}.jsonl"
    path = folder / "acceptance.yml"
    path.write_text(yaml.safe_dump({"environment": dict(environment), "cases": complete}, sort_keys=False))
    return path


def command(
    folder: Path, *words: str | Path, variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*COMMAND, *map(str, words)],
        cwd=folder,
        env=os.environ | dict(variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def run(folder: Path, candidates: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> int:
    """Runs the config in `folder`, and leaves the evidence in `folder/out`."""
    result = command(folder, "run", *candidates, "--output", "out", variables=variables)
    (folder / "run.log").write_text(result.stdout)
    return result.returncode
