"""The result of `mutate`, for the terminal and as Markdown."""

from collections.abc import Iterator
from typing import get_args

from acceptance.contracts.mutants import Mutant, Mutants, Outcome
from acceptance.reporting.text import fenced, markdown


def tally(document: Mutants) -> str:
    counts = document.counts
    each = ", ".join(f"{counts[outcome]} {outcome}" for outcome in get_args(Outcome))
    return f"{len(document.mutants)} of {document.possible} tried: {each}"


def headline(document: Mutants) -> str:
    caught, changing = document.counts["caught"], document.counts["caught"] + document.counts["missed"]
    if not document.possible:
        return "There is nothing to edit: the cases run no chosen line of the candidates that has an edit."
    if not changing:
        return "No edit that was tried changes training. Give a larger --budget, or name files with --only."
    return f"The cases catch {caught} of {changing} edits that change training ({caught / changing:.0%})."


def _place(mutant: Mutant) -> str:
    return f"{mutant.file}:{mutant.line}, in {mutant.function}"


def _diff(mutant: Mutant) -> list[str]:
    head = [f"--- a/{mutant.file}", f"+++ b/{mutant.file}", f"@@ -{mutant.line} +{mutant.line} @@"]
    return [*head, f"-{mutant.before}", f"+{mutant.after}"]


def _explanation(mutant: Mutant) -> Iterator[str]:
    if mutant.effect:
        yield f"Case {mutant.case}: {mutant.effect.description}"
    yield from (f"What would catch it: {advice}" for advice in mutant.would_catch)


def _missed(document: Mutants) -> list[Mutant]:
    return [mutant for mutant in document.mutants if mutant.outcome == "missed"]


def _remarks(document: Mutants) -> Iterator[str]:
    for mutant in document.mutants:
        if mutant.checks and not {"failed", "not-run"} & set(mutant.checks.values()):
            names = ", ".join(mutant.checks)
            yield f"At {_place(mutant)}, an edit only makes {names} stand down. List them under 'require'."
    yield from document.notes
    yield f"Edits with seed {document.seed}: {tally(document)}."


def as_lines(document: Mutants) -> Iterator[str]:
    for mutant in _missed(document):
        yield f"MISSED {_place(mutant)}"
        yield from (f"  {line}" for line in (*_diff(mutant)[-2:], *_explanation(mutant)))
    yield from _remarks(document)
    yield headline(document)


def as_markdown(document: Mutants) -> str:
    blocks = [f"## {markdown(headline(document))}", *(f"- {markdown(line)}" for line in _remarks(document))]
    for mutant in _missed(document):
        blocks += [f"### Missed: {markdown(_place(mutant))}", fenced(_diff(mutant), "diff")]
        blocks += [f"- {markdown(line)}" for line in _explanation(mutant)]
    return "\n\n".join(blocks) + "\n"
