"""The published JSON Schemas."""

import json

from pydantic import BaseModel

from acceptance.contracts.config import Config
from acceptance.contracts.host import Host
from acceptance.contracts.launch import Launch
from acceptance.contracts.lock import SharedLock
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.run import RunRecord
from acceptance.contracts.verdict import Verdict

DOCUMENTS: dict[str, type[BaseModel]] = {
    "config": Config,
    "host": Host,
    "lock": SharedLock,
    "run": RunRecord,
    "launch": Launch,
    "rank": RankEvidence,
    "verdict": Verdict,
}


def schema_text(document: str) -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(schema | DOCUMENTS[document].model_json_schema(), indent=2) + "\n"
