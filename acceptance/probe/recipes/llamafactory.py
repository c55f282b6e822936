"""LLaMA-Factory, through its own `run_exp`."""

import json
from typing import Any

from llamafactory.train.tuner import run_exp

from ..job import Job, replace_file
from .scaling import start_fp16_scale_low

_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
}


def train(job: Job) -> None:
    start_fp16_scale_low()
    folder = job.rank_file("dataset")
    folder.mkdir()
    columns = {"prompt": "output"} if job.args.get("stage") == "pt" else {"messages": "messages"}
    entry: dict[str, Any] = {"file_name": job.data, "columns": columns}
    if "messages" in columns:
        entry |= {"formatting": "sharegpt", "tags": _TAGS}
    replace_file(folder / "dataset_info.json", json.dumps({"acceptance": entry}).encode())
    defaults: dict[str, Any] = {"dataset": "acceptance", "dataset_dir": str(folder)}
    if job.has_experts and not job.args.get("use_kt"):
        # An expert that no token reaches has no gradient, and DDP refuses that unless it is told.
        defaults |= {"ddp_find_unused_parameters": True, "use_reentrant_gc": False}
    fixed = {
        "model_name_or_path": job.model,
        "output_dir": job.output,
        "resume_from_checkpoint": job.resume_from,
    }
    run_exp(args=defaults | job.args | fixed | ({"cutoff_len": job.length} if job.length else {}))
