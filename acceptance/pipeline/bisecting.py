"""Narrows the difference between a lock that passes and one that fails."""

from collections.abc import Callable, Collection, Mapping

Versions = Mapping[str, str]
Step = tuple[Versions, Versions]
"""A lock that passes, and the nearest one that fails."""
Mix = Callable[[Versions, Versions, Collection[str]], Versions | None]


def moved(before: Versions, after: Versions) -> list[str]:
    """The packages that both have, in other versions. Those that come or go follow from them."""
    return sorted(name for name in before.keys() & after.keys() if before[name] != after[name])


def bisect(good: Versions, bad: Versions, mix: Mix, fails: Callable[[Versions], bool]) -> Step:
    """A lock that passes and one that fails, with no lock between them that can be installed.

    `mix(one, other, names)` is `one` with those names at `other`'s versions, and with whatever that forces.
    """
    seen = [good, bad]
    while len(names := moved(good, bad)) > 1:
        half = len(names) // 2
        # Packages that constrain each other can make a half as large as the whole.
        parts = (names[:half], names[half:], *([name] for name in names))
        mixes = (mix(good, bad, part) for part in parts)
        between = next((one for one in mixes if one and all(moved(one, other) for other in seen)), None)
        if between is None:
            break
        seen.append(between)
        good, bad = (good, between) if fails(between) else (between, bad)
    return good, bad


def needed_changes(
    good: Versions, bad: Versions, mix: Mix, fails: Callable[[Versions], bool]
) -> tuple[list[Step], Versions]:
    """Each change without which it passes, and a lock that has those changes and no others.

    A bisection ends at the change that tips it, which may do so only because of others that came before.
    """
    steps: list[Step] = []
    passing = good
    while True:
        last, first = bisect(passing, bad, mix, fails)
        steps.append((last, first))
        needed = {name for step in steps for name in moved(*step)}
        alone = mix(good, first, needed)
        if not alone or not moved(alone, first) or not moved(alone, passing) or not fails(first):
            return steps, first
        if fails(alone):
            return steps, alone
        passing, bad = alone, first
