"""The published JSON Schemas."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

from acceptance.contracts import rank
from acceptance.contracts.base import Record
from acceptance.contracts.config import Case, Config
from acceptance.contracts.host import Host
from acceptance.contracts.launch import Launch
from acceptance.contracts.lock import SharedLock
from acceptance.contracts.mutants import Mutants
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.run import RunRecord
from acceptance.contracts.verdict import Verdict
from acceptance.probe import wire

DOCUMENTS: dict[str, Any] = {
    "config": Config,
    "host": Host,
    "lock": SharedLock,
    "run": RunRecord,
    "launch": Launch,
    "rank": RankEvidence,
    "verdict": Verdict,
    "mutants": Mutants,
}


def _field_docstrings(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    for owner in (base for base in reversed(model.__mro__) if Record in base.__mro__):
        (definition,) = ast.parse(
            inspect.getsource(
                getattr(wire, owner.__name__, owner) if owner.__module__ == rank.__name__ else owner
            )
        ).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, inspect.cleandoc(text)


class _Described(GenerateJsonSchema):
    """Reads the fields' docstrings here. pydantic's own option would read them whenever a command starts."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        for name, text in _field_docstrings(schema["cls"]):
            described["properties"][name]["description"] = text
        if (
            schema["cls"] is Case
        ):  # These two are expanded before the cases are read, and may supply the model.
            described["properties"]["matrix"] = {"type": "object", "title": "Matrix"}
            described["anyOf"] = [
                {"required": keys} for keys in (described.pop("required"), ["matrix"], ["args-from"])
            ]
        return described


def schema_text(document: str) -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return (
        json.dumps(schema | DOCUMENTS[document].model_json_schema(schema_generator=_Described), indent=2)
        + "\n"
    )
