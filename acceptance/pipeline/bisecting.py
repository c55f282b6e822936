"""Narrows the difference between a lock that passes and one that fails."""

from collections.abc import Callable, Collection, Mapping

Versions = Mapping[str, str]


def moved(before: Versions, after: Versions) -> list[str]:
    """The packages that both have, in other versions. Those that come or go follow from them."""
    return sorted(name for name in before.keys() & after.keys() if before[name] != after[name])


def bisect(
    good: Versions,
    bad: Versions,
    mix: Callable[[Versions, Versions, Collection[str]], Versions | None],
    fails: Callable[[Versions], bool],
) -> tuple[Versions, Versions]:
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
