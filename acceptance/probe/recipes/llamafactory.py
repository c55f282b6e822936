"""LLaMA-Factory, through its own `run_exp`."""

import json
from pathlib import Path
from typing import Any

from llamafactory.train.tuner import run_exp

from ..job import Job, read_rows, replace_file
from .scaling import start_fp16_scale_low

_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}


def _as_sharegpt(row: dict[str, Any]) -> dict[str, Any]:
    """It takes tools and calls as JSON in a string, and the answers to several calls as one turn."""
    messages: list[dict[str, str]] = []
    for message in row["messages"]:
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            messages.append({"role": "function_call", "content": json.dumps(calls, ensure_ascii=False)})
        elif message["role"] == "tool" == messages[-1]["role"]:
            messages[-1]["content"] += f"\n{message['content']}"
        else:
            messages.append({"role": message["role"], "content": message["content"]})
    tools = [tool["function"] for tool in row.get("tools", ())]
    return {"messages": messages, "tools": json.dumps(tools, ensure_ascii=False) if tools else ""}


def _dataset(job: Job, source: str, target: Path) -> dict[str, Any]:
    rows = read_rows(source)
    entry: dict[str, Any] = {"file_name": str(target)}
    if job.args.get("stage") == "pt":
        rows = [{"text": row.get("text") or row["messages"][-1]["content"]} for row in rows]
        entry["columns"] = {"prompt": "text"}
    else:
        rows = list(map(_as_sharegpt, rows))
        entry |= {
            "formatting": "sharegpt",
            "tags": _TAGS,
            "columns": {"messages": "messages", "tools": "tools"},
        }
    target.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return entry


def train(job: Job) -> None:
    start_fp16_scale_low()
    folder = job.rank_file("dataset")
    folder.mkdir()
    sources = {"acceptance": job.data, "held_out": job.holdout}
    entries = {name: _dataset(job, source, folder / f"{name}.jsonl") for name, source in sources.items()}
    replace_file(folder / "dataset_info.json", json.dumps(entries).encode())
    defaults: dict[str, Any] = {"dataset": "acceptance", "dataset_dir": str(folder)}
    if job.evaluates and not (job.args.get("val_size") or job.args.get("dataset_dir")):
        defaults["eval_dataset"] = "held_out"
    if job.has_experts and not job.args.get("use_kt"):
        # An expert that no token reaches has no gradient, and DDP refuses that unless it is told.
        defaults |= {"ddp_find_unused_parameters": True, "use_reentrant_gc": False}
    fixed = {
        "model_name_or_path": job.model,
        "output_dir": job.output,
        "resume_from_checkpoint": job.resume_from,
    }
    run_exp(args=defaults | job.args | fixed | ({"cutoff_len": job.length} if job.length else {}))
