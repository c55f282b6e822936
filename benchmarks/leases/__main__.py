"""python -m benchmarks.leases [--processes 32] [--leases 1000]

Processes compete for 8 scripted GPUs, with the default settling period, and about once a second one of
them gets SIGKILL. Exits with 1 on a double booking, a starved request, a stuck lock or a slow handover.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from acceptance.contracts.host import GpuLimits
from benchmarks.stacks import cases
from benchmarks.stacks.nvml import ScriptedGpus

GPUS = 8
# A request is noted a moment before it joins the queue, so two that close may be in either order.
TIE_SECONDS = 0.5


def read_events(folder: Path) -> list[dict]:
    path = folder / "events.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def compete(folder: Path, variables: dict[str, str], processes: int, leases: int) -> list[dict]:
    chance, serial, kills = random.Random(0), itertools.count(), []

    def start() -> subprocess.Popen:
        words = [sys.executable, "-m", "benchmarks.leases.contender", folder, str(next(serial))]
        return subprocess.Popen(words, env=os.environ | variables)

    running = [start() for _ in range(processes)]
    try:
        while sum(event["event"] == "granted" for event in read_events(folder)) < leases:
            time.sleep(chance.uniform(0.5, 1.5))
            assert all(process.poll() is None for process in running), "a contender failed"
            last = {event["who"]: event["event"] for event in read_events(folder)}
            holders = [process for process in running if last.get(process.args[-1]) == "granted"]
            victim = chance.choice(holders if holders and chance.random() < 0.1 else running)
            victim.kill()
            victim.wait()
            kills.append({"event": "killed", "who": victim.args[-1], "at": time.time()})
            running[running.index(victim)] = start()
    finally:
        for process in running:
            process.kill()
            process.wait()
    return sorted([*read_events(folder), *kills], key=lambda event: event["at"])


def replay(events: list[dict]) -> dict[str, list]:
    found = {"waits": [], "handovers": [], "passed over": [], "killed holders": []}
    waiting, holding, freed, settled = {}, {}, {}, 0.0
    for event in events:
        who, at = event["who"], event["at"]
        if event["event"] == "asked":
            waiting[who] = event
        elif event["event"] == "granted":
            asked, holding[who] = waiting.pop(who), event["gpus"]
            found["waits"].append((asked["count"], at - asked["at"]))
            # One who needs every GPU must never be passed.
            found["passed over"] += [
                other
                for other in waiting.values()
                if other["count"] == GPUS and other["at"] < asked["at"] - TIE_SECONDS
            ]
            # The clock starts when nothing but the handover was in the way.
            ready = max(freed.get(uuid, 0) for uuid in event["gpus"])
            if ready > max(asked["at"], settled) and not any(o["at"] < asked["at"] for o in waiting.values()):
                found["handovers"].append(at - max(ready, found.get("moved", 0)))
            found["moved"] = at
        elif event["event"] == "released":
            freed |= dict.fromkeys(holding.pop(who), at)
        elif waiting.pop(who, None):
            found["moved"] = at
        elif who in holding:
            found["killed holders"].append(holding.pop(who))
            settled = at + GpuLimits().settle + 3  # A killed holder's GPUs settle, once its job has ended.
    return found


def spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--processes", type=int, default=32)
    parser.add_argument("--leases", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.monotonic()
        gpus = ScriptedGpus(folder, "i" * GPUS, settle=GpuLimits().settle)
        events = compete(folder, gpus.variables, options.processes, options.leases)
        seconds = time.monotonic() - started
        time.sleep(3)  # The last jobs end.
        state = json.loads(cases.command(folder, "gpus", "--json", variables=gpus.variables).stdout)
        stuck = sum(gpu["state"] != "free" for gpu in state["gpus"]) + len(state["queue"])
        doubles = (
            len((folder / "double-bookings").read_text().split())
            if (folder / "double-bookings").exists()
            else 0
        )
    found, kills = replay(events), sum(event["event"] == "killed" for event in events)
    print(f"{len(found['waits'])} leases in {seconds:.0f} s.")
    print(f"{kills} kills, {len(found['killed holders'])} of them of holders.")
    print(f"Double bookings: {doubles}. Stuck locks or tickets: {stuck}.")
    print(f"Times that a request for all GPUs was passed over: {len(found['passed over'])}.")
    for count in sorted({count for count, _ in found["waits"]}):
        waits = [wait for own, wait in found["waits"] if own == count]
        print(f"{len(waits)} waits for {count} GPU(s): {spread(waits)}.")
    handovers = found["handovers"]
    print(f"{len(handovers)} handovers: {spread(handovers)}.")
    return bool(doubles or stuck or found["passed over"] or max(handovers) >= 1)


if __name__ == "__main__":
    sys.exit(main())
