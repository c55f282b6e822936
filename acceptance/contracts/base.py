"""What all documents share."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, WithJsonSchema

FormatVersion = Literal[1]
EvidenceFormat = Literal[1, 2]
"""That of run.json, launch.json and the rank files. A later one only adds fields."""
EVIDENCE_FORMAT: EvidenceFormat = 2

# JSON has no spelling for non-finite numbers, so they travel as strings.
Number = Annotated[
    float,
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}),
]


class Record(BaseModel):
    """A part of the evidence."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")


def digest_of(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
