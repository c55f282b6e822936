"""The five released wheels of KTransformers, and how they train without a GPU."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import yaml

from acceptance.planning.tiny import build_tiny_model
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import released

_HERE = Path(__file__).parent
SHIM = _HERE / "kt_shim"
EXAMPLE = _HERE.parents[1] / "examples/ktransformers"

KERNEL = "kt-kernel==0.7.2"
TRANSFORMERS = "transformers-kt==5.6.0.post6"
WHEELS = (
    "ktransformers==0.7.2",
    KERNEL,
    TRANSFORMERS,
    "accelerate-kt==1.14.0.post4",
    "llamafactory-kt==0.9.6.dev0",
)

_CONFIG = yaml.safe_load((EXAMPLE / "acceptance.yml").read_text())
ENVIRONMENT = _CONFIG["environment"] | {"mounts": ["kt_shim"], "env": {"PYTHONPATH": "kt_shim"}}
CASE = {key: _CONFIG["cases"]["tiny"][key] for key in ("recipe", "model", "args", "exercises")} | {
    "accelerate": yaml.safe_load((EXAMPLE / "fsdp2.yaml").read_text())
}
"""The example's first case."""


def case(keys: dict | None = None, kt_config: dict | None = None, **args: object) -> dict:
    # KT pins a thread to each of the first cores, where they spin.
    own = CASE["args"]["kt_config"] | {"kt_num_threads": 1} | (kt_config or {})
    return CASE | (keys or {}) | {"args": CASE["args"] | {"kt_config": own} | args}


FP8 = case({"model": "fp8"}, {"kt_backend": "FP8", "kt_expert_weight_format": "fp8"})
INT4 = case(
    {"model": "int4"},
    {"kt_backend": "RAWINT4", "kt_expert_weight_format": "rawint4", "kt_force_fused_expert_lora": True},
    trust_remote_code=True,
)


def lay_out(folder: Path, models: Iterable[str] = ()) -> Path:
    """The shim, the quantised models among `models`, and the wheels. Returns the folder of the wheels."""
    shutil.copytree(SHIM, folder / "kt_shim", dirs_exist_ok=True)
    if forms := {"fp8", "int4"} & set(models):
        with tempfile.TemporaryDirectory() as scratch:
            stack = BareStack(Path(scratch))
            for form in forms:
                build_tiny_model("llama", folder / form)
                stack.run(_HERE / "quantised_model.py", folder / form, form)
    (folder / "dist").mkdir(exist_ok=True)
    for wheel in map(released, WHEELS):
        shutil.copy(wheel, folder / "dist")
    return folder / "dist"
