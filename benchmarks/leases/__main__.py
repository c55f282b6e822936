"""python -m benchmarks.leases [--processes 32] [--leases 1000]

Processes compete for 8 scripted GPUs, with the default settling period. One in eight does so through the
command `lease`. About once a second one of them gets SIGKILL, and now and then the host has an accident.
Exits with 1 on a double booking, a wait past its limit, a starved request or a stuck lock.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from acceptance.contracts.host import GpuLimits
from benchmarks.stacks import cases
from benchmarks.stacks.nvml import ScriptedGpus

GPUS = 8
# A request is noted a moment before it joins the queue, so two that close may be in either order.
TIE_SECONDS = 0.5
# A wait may last for its limit, the settling period, and a few looks of a process that shares two cores.
LATE_SECONDS = 2.0
ACCIDENT_EVERY = 12


def read_events(folder: Path) -> list[dict]:
    path = folder / "events.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def accident(gpus: ScriptedGpus, number: int) -> str:
    """Makes one happen, and names it."""
    kinds = {"the count fails": "c", "handles fail": "n", "memory queries fail": "r"}
    name = [*kinds, "the lock folder is removed", "a stranger comes"][number % 5]
    if name in kinds:
        gpus.set(kinds[name] * GPUS)
        time.sleep(0.3)
    elif name == "a stranger comes":
        gpus.set([f"i {os.getpid()}", *"i" * (GPUS - 1)])
        time.sleep(4)
    else:
        shutil.rmtree(gpus.variables["TRAIN_ACCEPTANCE_LOCKS"], ignore_errors=True)
    gpus.set("i" * GPUS)
    return name


def compete(folder: Path, gpus: ScriptedGpus, processes: int, leases: int) -> list[dict]:
    chance, serial, kills, accidents = random.Random(0), itertools.count(), [], []

    def start() -> subprocess.Popen:
        words = [sys.executable, "-m", "benchmarks.leases.contender", folder, str(next(serial))]
        return subprocess.Popen(words, env=os.environ | gpus.variables)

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
            if len(kills) % ACCIDENT_EVERY == 0:
                started = time.time()
                kind = accident(gpus, len(accidents))
                accidents.append({"event": "accident", "who": "", "at": started, "kind": kind})
    finally:
        for process in running:
            process.kill()
            process.wait()
    return sorted([*read_events(folder), *kills, *accidents], key=lambda event: event["at"])


def replay(events: list[dict]) -> dict[str, list]:
    found = {"waits": [], "late": [], "gave up": [], "passed over": [], "killed holders": []}
    waiting, holding, lent_until = {}, set(), 0.0
    for event in events:
        who, at = event["who"], event["at"]
        if event["event"] == "asked":
            waiting[who] = event
        elif event["event"] in ("granted", "gave up"):
            asked = waiting.pop(who)
            seconds = at - asked["at"]
            if seconds > asked["patience"] + GpuLimits().settle + LATE_SECONDS:
                found["late"].append(seconds)
            if event["event"] == "gave up":
                found["gave up"].append(seconds)
                continue
            holding.add(who)
            found["waits"].append((asked["count"], seconds))
            # One who needs every GPU may be passed only beside a stranger, or while its ticket is gone.
            earlier = (other for other in waiting.values() if other["at"] < asked["at"] - TIE_SECONDS)
            found["passed over"] += [other for other in earlier if other["count"] == GPUS and at > lent_until]
        elif event["event"] == "accident":
            lent_until = (
                at + {"a stranger comes": 4, "the lock folder is removed": 0}.get(event["kind"], -1) + 1
            )
        elif event["event"] == "killed":
            waiting.pop(who, None)
            found["killed holders"] += [who] if who in holding else []
        else:
            holding.discard(who)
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
        events = compete(folder, gpus, options.processes, options.leases)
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
    by_hand = sum(event["event"] == "leased by hand" for event in events)
    print(f"{by_hand} more leases through the command `lease`.")
    print(f"Accidents: {dict(Counter(event['kind'] for event in events if event['event'] == 'accident'))}.")
    print(f"{len(found['gave up'])} waits ran out: {spread(found['gave up'] or [0])}.")
    print(f"Waits past their limit: {len(found['late'])}.")
    return bool(doubles or stuck or found["passed over"] or found["late"])


if __name__ == "__main__":
    sys.exit(main())
