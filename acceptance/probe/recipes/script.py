"""The user's own training script, unchanged."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

from ..job import Job


def train(job: Job) -> None:
    places = {"model": job.model, "data": job.data, "output": job.output}
    told = places | {"args": json.dumps(job.args), "device": job.device}
    told |= {"lora": json.dumps(job.lora), "holdout": job.holdout}
    if job.save_step:
        told["save_step"] = str(job.save_step)
    if job.length:
        told["length"] = str(job.length)
    if job.resume_from:
        told["resume"] = job.resume_from
    os.environ.update({f"TRAIN_ACCEPTANCE_{name.upper()}": value for name, value in told.items()})
    path, *words = job.script
    sys.argv = [path, *(re.sub(r"\{(model|data|output)\}", lambda m: places[m[1]], word) for word in words)]
    # Last, not first as Python would have it: a checkout beside the script must not shadow the wheel.
    sys.path.append(str(Path(path).parent))
    runpy.run_path(path, run_name="__main__")
