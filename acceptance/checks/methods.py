"""Whether the method that a script was seen to use is one that its case or its own text asks for."""

from collections.abc import Iterator

from acceptance.checks.findings import Mismatch
from acceptance.contracts.expected import Expected, Unknown
from acceptance.contracts.rank import Setup
from acceptance.recipes._mentions import (
    ANY_START,
    CONFIG_NAMES,
    READ_QUANTISERS,
    STARTS,
    STARTS_AT_ZERO,
    UNREAD_QUANTISERS,
)


def _is_named(initialisation: str, named: frozenset[str]) -> bool:
    known = [start for start in STARTS if initialisation.startswith(start)]
    if known:
        return known[0] in named
    return initialisation not in STARTS_AT_ZERO and "init_lora_weights" in named


def unasked_start(expected: Expected, setup: Setup) -> Iterator[Mismatch]:
    """LoRA starts as no change, unless the script names another initialisation or loads an adapter."""
    named, initialisation = expected.own_starts, setup.initialisation
    if (
        isinstance(named, Unknown)
        or initialisation is None
        or not (setup.placement and setup.placement.started)
    ):
        return
    if ANY_START not in named and not _is_named(initialisation, named):
        yield (
            "the adapter's start",
            f"as a change (init_lora_weights is {initialisation})",
            "as no change, since neither lora.init_lora_weights nor the script asks for another",
        )


def is_asked_kind(expected: Expected, setup: Setup) -> bool:
    """Whether an adapter other than LoRA was trained, and the case or its script names that kind."""
    kind = setup.adapter_kind or "LORA"
    config_name = CONFIG_NAMES.get(kind, kind.lower().replace("_", ""))
    return kind != "LORA" and (expected.adapter_kind == kind or config_name in expected.own_methods)


def asks_for_unread_quantisation(expected: Expected) -> bool:
    return (expected.quantised_on_loading and not expected.bits) or bool(
        UNREAD_QUANTISERS & expected.own_methods
    )


def asks_for_quantisation(expected: Expected) -> bool:
    return bool(expected.kt or not expected.unquantised or READ_QUANTISERS & expected.own_methods)
