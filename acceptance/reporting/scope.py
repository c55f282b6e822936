"""What a passed case proves and what it leaves open, in the words that every rendering shares."""

from dataclasses import dataclass

from acceptance.contracts.verdict import CaseVerdict, Judged, Scope, Verdict

_LABELS = {"partial": "Proven in part", "none": "Not judged"}


@dataclass(frozen=True)
class Line:
    label: str
    parts: str
    reason: str = ""

    @property
    def text(self) -> str:
        return f"{self.parts}. {self.reason}".rstrip()


@dataclass(frozen=True)
class CaseScope:
    name: str
    subject: str
    lines: list[Line]


def _subject(scope: Scope) -> str:
    ranks = "1 rank" if scope.ranks == 1 else f"{scope.ranks} ranks"
    if scope.sharding not in (None, "replicated"):
        ranks += f" under {scope.sharding}"
    facts = [f"{scope.model} on {scope.device}", scope.dtype, ranks, f"depth {scope.depth}"]
    return ", ".join(filter(None, facts))


def _lines(judged: Judged) -> list[Line]:
    """Parts with the same extent and reason share a line."""
    proven = [part for part, extent in judged if extent.extent == "full"]
    lines = [Line("Proven", ", ".join(proven))] if proven else []
    for kind, label in _LABELS.items():
        by_reason: dict[str, list[str]] = {}
        for part, extent in judged:
            if extent.extent == kind:
                by_reason.setdefault(extent.reason, []).append(part)
        lines += [Line(label, ", ".join(parts), reason) for reason, parts in by_reason.items()]
    return lines


def scope_of(case: CaseVerdict) -> CaseScope | None:
    if case.scope is None or case.judged is None:
        return None
    return CaseScope(case.name, _subject(case.scope), _lines(case.judged))


def of_a_pass(verdict: Verdict) -> list[CaseScope]:
    """Empty for any other verdict, which opens with its cause."""
    scopes = map(scope_of, verdict.cases if verdict.status == "passed" else ())
    return [scope for scope in scopes if scope]
