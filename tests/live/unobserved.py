"""The trainer recipe by itself: no observer is imported."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[2]))
from acceptance.probe.recipes.trainer import train

folder = Path(sys.argv[1])
plan = json.loads((folder / "plan.json").read_text())
places = {"model": str(folder / "model"), "data": str(folder / "rows.jsonl"), "output": str(folder / "saved")}
train(
    SimpleNamespace(
        length=None,
        args=plan["args"],
        lora=plan["lora"],
        world_size=2,
        has_experts=False,
        resume_from=None,
        **places,
    )
)
assert not [name for name in sys.modules if ".observers" in name]
