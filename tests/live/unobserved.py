"""The trainer recipe by itself: no observer is imported."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from acceptance.probe.job import Job
from acceptance.probe.recipes.trainer import train

folder = Path(sys.argv[1])
plan = json.loads((folder / "plan.json").read_text())
places = {"model": str(folder / "model"), "data": str(folder / "rows.jsonl"), "output": str(folder / "saved")}
train(
    Job(
        stamp={"world_size": 2},
        recipe="trainer",
        device="cpu",
        args=plan["args"],
        lora=plan["lora"],
        script=[],
        holdout="",
        folder=str(folder),
        kept=str(folder),
        **places,
    )
)
assert not [name for name in sys.modules if ".observers" in name]
