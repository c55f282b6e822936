"""What the tensors and modules that the evidence names are for."""

from collections.abc import Sequence

from acceptance.contracts.rank import Setup
from acceptance.probe.naming import matches, unfold
from acceptance.probe.wire import RecordedRole


class Roles:
    def __init__(self, setup: Setup, unreached: Sequence[str] = ()) -> None:
        """`unreached` has patterns of what the case says that text does not pass through."""
        self._names = {role: set(unfold(folded)) for role, folded in (setup.roles or {}).items()}
        self._unreached = unreached

    def has(self, name: str, role: RecordedRole) -> bool:
        return name in self._names.get(role, ())

    def count(self, role: RecordedRole, among: set[str]) -> int:
        return len(among & self._names.get(role, set()))

    def is_idle_for_text(self, name: str) -> bool:
        return self.has(name, "idle-for-text") or any(matches(name, pattern) for pattern in self._unreached)
