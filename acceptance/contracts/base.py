"""What all documents share."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, WithJsonSchema

from acceptance.probe.wire import EvidenceFormat as EvidenceFormat

FormatVersion = Literal[1]
EVIDENCE_FORMAT: EvidenceFormat = 5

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
