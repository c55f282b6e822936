"""Each analysis, by the field of the rank file that it fills."""

from collections.abc import Callable
from typing import Any

from . import coverage, layers, logits, losses, replay, rows, saved, slope, weights
from .replayer import Replayer

ANALYSES: dict[str, Callable[[Replayer], Any]] = {
    "saved": saved.compare_saved,
    "layers_recorded": layers.record_layers,
    "base": weights.compare_base,
    "sync": weights.digest_layers,
    "final_distance": weights.distance_from_uninterrupted,
    "rows": rows.identify_rows,
    "coverage": coverage.measure_coverage,
    "replay": replay.replay_steps,
    "slope": slope.measure_slopes,
    "causal_error": logits.measure_causality,
    "randomness": logits.measure_randomness,
    "logits_kept": logits.keep_logits,
    "falls": losses.first_step_losses,
    "holdout": losses.holdout_losses,
    "overfit": losses.overfit_losses,
}
