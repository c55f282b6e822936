"""The families that the pinned stack really trains wrongly."""

FAULTS: dict[str, str] = {}
