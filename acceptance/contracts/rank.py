"""rank-N.json: a pydantic model for each of the dataclasses that the probe writes."""

from typing import TYPE_CHECKING, Any, Literal  # noqa: F401 - the annotations name it

from pydantic import create_model, model_validator

from acceptance.contracts.base import Record
from acceptance.probe import wire

if TYPE_CHECKING:
    from acceptance.probe.wire import *  # noqa: F403
else:
    from acceptance.contracts.base import EvidenceFormat, Number  # noqa: F401
    from acceptance.probe.wire import RecordedRole, Sharding  # noqa: F401


def _whole(facts: wire.RankEvidence) -> wire.RankEvidence:
    if facts.state in ("trained", "finished") and facts.setup and not facts.steps:
        raise ValueError("it describes training, and has no steps")
    return facts


def _model(kind: type[wire.Fact]) -> Any:
    fields: dict[str, Any] = {}
    for name, annotation in kind.__annotations__.items():
        default = kind.declared.get(name, ...)
        fields[name] = (
            annotation,
            globals()[type(default).__name__]() if isinstance(default, wire.Fact) else default,
        )
    checked: Any = {"whole": model_validator(mode="after")(_whole)} if kind is wire.RankEvidence else {}
    base, doc = globals().get(kind.__bases__[0].__name__, Record), kind.declared["__doc__"]
    return create_model(
        kind.__name__, __base__=base, __doc__=doc, __module__=__name__, __validators__=checked, **fields
    )


for _kind in vars(wire).values():
    if isinstance(_kind, type) and wire.Fact in _kind.__mro__[1:]:
        globals()[_kind.__name__] = _model(_kind)
