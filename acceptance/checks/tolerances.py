"""Limits beside those that a case can adjust. docs/tolerances.md derives them."""

from typing import Literal

Precision = Literal["fp32", "fp16", "bf16"]

# The layer checks add this many times the error that the reference layer has in the dtype of training.
NOISE_FACTOR = 2

# Noise above this would let a wrong layer pass. The second is for a case that quantises its model.
MOST_NOISE, MOST_QUANTISED_NOISE = 0.1, 0.2

# A check that compares a part of the tensors, rows or probes needs this share of them.
LEAST_SHARE = 0.5

# One tensor's gradient is noisier than the whole.
SINGLE_TENSOR_FACTOR = 5

# The relative change in a loss that rounding alone can cause.
LOSS_NOISE: dict[Precision, float] = {"fp32": 1e-5, "fp16": 3e-4, "bf16": 2e-3}

# loss.falls asks for the lesser of: a share of the loss, and a share of what the updates could gain.
REQUIRED_DROP = 0.01
REQUIRED_SHARE = 0.03

# While SGD has moved the adapter by less than this, the update of an A matrix can be lost to rounding.
SGD_DISTANCE = 1e-2

# Of one fp32 tensor's update, against AdamW's formula on the same gradients.
UPDATE_ERROR = 1e-2

RESUMED_LOSS_MARGIN = 5e-3
# Where two runs are not bit-equal, Adam lets their rounding grow. This share of the loss is allowed then.
RESUMED_LOSS_SHARE = 0.02
# Between the gradients that the stopped and the resumed launch get from one state and the same rows.
HANDOVER_DISTANCE: dict[Precision, float] = {"fp32": 2e-2, "fp16": 5e-2, "bf16": 0.1}
RESUMED_DISTANCE: dict[Precision, float] = {"fp32": 1e-2, "fp16": 0.1, "bf16": 0.2}
