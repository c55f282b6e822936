"""What the tensors and modules that the evidence names are for."""

from collections.abc import Mapping, Sequence

from acceptance.contracts.rank import Setup
from acceptance.probe.naming import matches, unfold
from acceptance.probe.wire import RecordedRole


class Roles:
    def __init__(
        self, setup: Setup, unreached: Sequence[str] = (), image_parts: Mapping[str, bool] | None = None
    ) -> None:
        """`unreached` and `image_parts` are as in Expected."""
        self._image_parts = image_parts or {}
        self._names: dict[str, set[str]] = {
            role: set(unfold(folded)) for role, folded in (setup.roles or {}).items()
        }
        self._unreached = unreached

    def has(self, name: str, role: RecordedRole) -> bool:
        return name in self._names.get(role, ())

    def count(self, role: RecordedRole, among: set[str]) -> int:
        return len(among & self._names.get(role, set()))

    def _is_unreached(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self._unreached)

    def is_trained_for_images(self, name: str) -> bool | None:
        """For what images pass through: whether it is to be trained as the rest is. Otherwise None."""
        parts = (trained for role, trained in self._image_parts.items() if name in self._names.get(role, ()))
        return None if self._is_unreached(name) else next(parts, None)

    def is_frozen(self, name: str) -> bool:
        return any(
            not trained and name in self._names.get(role, ()) for role, trained in self._image_parts.items()
        )

    def is_idle(self, name: str) -> bool:
        """Tells whether trainers may differ in what they do with it, since the rows give it no gradient."""
        is_idle_for_text = self.has(name, "idle-for-text") and self.is_trained_for_images(name) is None
        return is_idle_for_text or self._is_unreached(name)
