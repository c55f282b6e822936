"""Each analysis, by the field of the rank file that it fills, with what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, TypeVar

from ..blame import NotUnderstoodError
from .replayer import Replayer

Measure = TypeVar("Measure", bound=Callable[[Replayer], Any])


@dataclass(frozen=True)
class Analysis:
    measure: Callable[[Replayer], Any]
    """Returns the fact, or raises NotUnderstoodError with the reason why there is none."""
    needs: tuple[str, ...] = ()
    """Analyses without whose results it has none."""
    after: tuple[str, ...] = ()
    """Analyses that go first, if they are wanted."""
    untouched: bool = False
    """Whether it needs the model as the trainer left it, before any values are put back."""
    tokens: bool = False
    """Whether it needs a model that is given token ids."""

    def ensure_possible(self, replayer: Replayer) -> None:
        if self.tokens and not replayer.first_batch.ids.numel():
            raise NotUnderstoodError(
                "The model is given no token ids, so there is no text to judge. State 'head: other'."
            )
        if self.tokens:
            replayer.architecture.ensure_rows_first(replayer.snapshots[0].batches)
        facts = replayer.recorder.facts
        for name in self.needs:
            if name in facts.unmeasured:
                raise NotUnderstoodError(facts.unmeasured[name])
            if name in facts.errors:
                raise RuntimeError(f"'{name}' failed with {facts.errors[name]}")


ANALYSES: dict[str, Analysis] = {}


def analysis(fact: str, **needs: Any) -> Callable[[Measure], Measure]:
    def declare(measure: Measure) -> Measure:
        ANALYSES[fact] = Analysis(measure, **needs)
        return measure

    return declare


def in_order(wanted: list[str]) -> list[str]:
    """Returns the analyses for the wanted facts, in the same order on every rank. Observers give the rest."""
    for module in iter_modules([str(Path(__file__).parent)]):
        import_module(f".{module.name}", __package__)
    asked = [name for name in wanted if name in ANALYSES]
    due = sorted({*asked, *(needed for name in asked for needed in ANALYSES[name].needs)})
    untouched = [name for name in due if ANALYSES[name].untouched]
    order: TopologicalSorter[str] = TopologicalSorter()
    for name in due:
        declared = ANALYSES[name]
        earlier = [*declared.needs, *declared.after, *(() if declared.untouched else untouched)]
        order.add(name, *(other for other in earlier if other in due))
    return list(order.static_order())
