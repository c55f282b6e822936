"""The case's rows as LLaMA-Factory takes them."""

import json
from pathlib import Path
from typing import Any

from ..job import Job, read_rows

_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}


def _turns(given: list[dict[str, Any]]) -> list[dict[str, str]]:
    """It takes calls as JSON in a string, and the answers to several calls as one turn."""
    messages: list[dict[str, str]] = []
    for message in given:
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            messages.append({"role": "function_call", "content": json.dumps(calls, ensure_ascii=False)})
        elif message["role"] == "tool" == messages[-1]["role"]:
            messages[-1]["content"] += f"\n{message['content']}"
        else:
            messages.append({"role": message["role"], "content": message["content"]})
    return messages


def _as_sharegpt(row: dict[str, Any]) -> dict[str, Any]:
    tools = [tool["function"] for tool in row.get("tools", ())]
    answers = {side: _turns(row[side])[0] for side in ("chosen", "rejected") if side in row}
    return answers | {
        **({"kto_tag": row["kto_tag"]} if "kto_tag" in row else {}),
        "messages": _turns(row["prompt" if answers else "messages"]),
        "tools": json.dumps(tools, ensure_ascii=False) if tools else "",
    }


def _entry(job: Job, source: str, target: Path) -> dict[str, Any]:
    rows = read_rows(source)
    entry: dict[str, Any] = {"file_name": str(target)}
    if job.args.get("stage") == "pt" or "text" in rows[0]:
        rows = [{"text": row.get("text") or row["messages"][-1]["content"]} for row in rows]
        entry["columns"] = {"prompt": "text"}
    else:
        images = any("images" in row for row in rows)
        rows = [_as_sharegpt(row) | ({"images": row.get("images", [])} if images else {}) for row in rows]
        entry |= {"formatting": "sharegpt", "tags": _TAGS, "ranking": "chosen" in rows[0]}
        entry["columns"] = {key: key for key in rows[0]}
    target.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return entry


def write_dataset(job: Job) -> str:
    """Its `dataset_dir`, with the datasets `acceptance` and `held_out`."""
    folder = job.rank_file("dataset")
    folder.mkdir()
    sources = {"acceptance": job.data, "held_out": job.holdout}
    entries = {name: _entry(job, source, folder / f"{name}.jsonl") for name, source in sources.items()}
    (folder / "dataset_info.json").write_text(json.dumps(entries), encoding="utf-8")
    return str(folder)
