"""The share of its peak that a learning rate has after some updates, under transformers' schedules."""

import math
from collections.abc import Callable
from typing import Any

from acceptance.contracts.expected import Schedule


def _wave(done: float, cycles: float) -> float:
    return (1 + math.cos(2 * math.pi * cycles * done)) / 2


def _stable_then_decaying(made: int, warm: int, total: int, options: dict[str, Any]) -> float:
    usual = int((total - warm) * options["stable_share"] + 1e-9) if "stable_share" in options else None
    decay = options.get("num_decay_steps", total - warm - (usual or 0))
    stable = options.get("num_stable_steps", total - warm - decay if usual is None else usual)
    falls: dict[str, Callable[[float], float]] = {
        "linear": lambda done: 1 - done,
        "cosine": lambda done: _wave(done, 0.5 if made < warm else options.get("num_cycles", 0.5)),
        "1-sqrt": lambda done: 1 - math.sqrt(done),
    }
    if made < warm:
        share = falls[options.get("warmup_type", "linear")](1 - made / warm)
    elif made < warm + stable:
        share = 1.0
    else:
        done = (made - warm - stable) / max(decay, 1)
        share = falls[options.get("decay_type", "cosine")](done) if made < warm + stable + decay else 0.0
    least: float = options.get("min_lr_ratio", 0)
    return least + (1 - least) * share


def share_of_peak(schedule: Schedule, made: int, total: int, rate: float) -> float | None:
    """None where it follows a metric, or is not known. A floor is stated against the usual `rate`."""
    shape, options = (
        schedule.shape,
        {key: value for key, value in schedule.options.items() if value is not None},
    )
    warm = schedule.warm_up_steps or math.ceil(total * schedule.warm_up_share)
    done, cycles = (made - warm) / max(total - warm, 1), options.get("num_cycles")
    waves = 0.5 if cycles is None else cycles
    least = options.get("min_lr_rate") or options.get("min_lr", 0) / (rate or 1)
    if shape == "constant" or (shape in ("reduce_lr_on_plateau", "greedy") and not made):
        return 1.0
    if shape == "warmup_stable_decay":
        return _stable_then_decaying(made, warm, total, options)
    if shape == "cosine_warmup_with_min_lr":  # It is one step ahead of the others.
        if made >= warm:
            return float(least + (1 - least) * _wave(done + 1 / max(total - warm, 1), waves))
        start = options.get("warmup_lr_rate")
        return (made + 1) / warm if start is None else float(start + (1 - start) * made / max(warm - 1, 1))
    end, scale = options.get("lr_end", 1e-7) / (rate or 1), options.get("timescale") or warm or 10_000
    after_warm_up: dict[str, Callable[[], float]] = {
        "constant_with_warmup": lambda: 1.0,
        "linear": lambda: max(1 - done, 0),
        "cosine": lambda: _wave(done, waves),
        "cosine_with_min_lr": lambda: least + (1 - least) * _wave(done, waves),
        "cosine_with_restarts": lambda: _wave((cycles or 1) * done % 1, 0.5) * (done < 1),
        "polynomial": lambda: end + (1 - end) * max(1 - done, 0) ** options.get("power", 1),
        "inverse_sqrt": lambda: math.sqrt(scale / (made + scale - warm)),
    }
    if shape not in after_warm_up:
        return None
    return made / warm if made < warm else after_warm_up[shape]()
