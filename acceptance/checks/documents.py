"""Where packing splits rows: was each token of the data seen once in each epoch, but for a remainder?"""

import math

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.epochs import Stream, drops_last, planned_epochs
from acceptance.checks.findings import NotRunError, finding, listing
from acceptance.contracts.expected import Supervision, Unknown
from acceptance.contracts.rank import Documents
from acceptance.contracts.verdict import CheckResult

_FINDINGS = {
    "unterminated": "Documents run into each other with no end token between them",
    "unexplained": "Sequences are not pieces of the data's documents, in their order",
    "gaps": "Tokens within a document are left out",
}
_FEWEST_TO_SHUFFLE = 8


def _supervision(case: CaseFacts) -> Supervision:
    return case.with_reported.supervision or Supervision()


def documents_of(case: CaseFacts) -> Documents:
    documents = case.each("rows", lambda facts: facts.rows)[0].documents
    is_guessed = not case.plan.data.text and _supervision(case).template != "chat"
    if documents is None or (is_guessed and (documents.unexplained.count or documents.unterminated.count)):
        raise NotRunError(
            "Rows are split over sequences, and their tokens are not known to be the model's template's. "
            "Use rows of 'text', or a script that offers 'template'."
        )
    return documents


class _Allowances:
    """How many tokens an epoch may leave out, and how many it may repeat."""

    def __init__(self, case: CaseFacts, documents: Documents) -> None:
        groups = case.plan.settings.data_parallel
        self.set_aside = sum(documents.unseen[: case.plan.data.rows - Stream(case).kept])
        self.remainders = _supervision(case).remainders
        self.whole_sequences = documents.rounds.most_tokens if drops_last(case) else 0
        if isinstance(case.expected.drops_last, Unknown) and not case.ranks()[0].trainer:
            self.whole_sequences = (groups - 1) * documents.limit  # Its sampler may even out ranks so.
        self.left_out = self.remainders * (documents.limit - 1) + self.whole_sequences + self.set_aside
        self.repeated = documents.rounds.most_tokens if groups > 1 else 0


def _in_whole_epochs(documents: Documents, allowed: _Allowances, epochs: int) -> CheckResult | None:
    lacking = sum((epochs - times) * tokens for times, tokens in documents.times.items() if times < epochs)
    again = sum((times - epochs) * tokens for times, tokens in documents.times.items() if times > epochs)
    misplaced = min(again, lacking, documents.doubtful)
    again -= misplaced
    lacking -= misplaced
    if again > epochs * allowed.repeated:
        message = f"In {epochs} epoch(s), {again} tokens were seen once too often."
        return finding("failed", message, observed=again, limit=epochs * allowed.repeated)
    if lacking > epochs * allowed.left_out:
        message = f"In {epochs} epoch(s), {lacking} tokens were left out, which is more than a remainder."
        return finding("failed", message, observed=lacking, limit=epochs * allowed.left_out)
    if documents.cut.count > allowed.remainders and not allowed.whole_sequences:
        message = f"Documents were seen only in part: {listing(documents.cut)}."
        return finding("failed", message, observed=documents.cut.count, limit=allowed.remainders)
    return None


def _in_part_of_an_epoch(documents: Documents, allowed: _Allowances) -> CheckResult | None:
    for level in range(1, max(documents.times)):
        ahead = sum(tokens for times, tokens in documents.times.items() if times > level)
        behind = sum(tokens for times, tokens in documents.times.items() if times < level)
        if ahead > level * allowed.repeated + documents.doubtful and behind > level * allowed.left_out:
            message = f"{ahead} tokens came round again while {behind} had not had their turn."
            return finding("failed", message, observed=ahead, limit=level * allowed.repeated)
    return None


def _keeps_its_order(case: CaseFacts, epochs: int) -> bool:
    steps = case.ranks()[0].steps
    each = len(steps) // epochs
    sequences = (
        sum(size for step in steps[:each] for size in step.batch_sizes) * case.plan.settings.data_parallel
    )
    digests = [step.batches_digest for step in steps]
    return sequences >= _FEWEST_TO_SHUFFLE and digests[:each] == digests[each : 2 * each]


def documents_covered(case: CaseFacts) -> CheckResult:
    documents, ranks = documents_of(case), list(case.ranks())
    for kind, what in _FINDINGS.items():
        if (names := getattr(documents, kind)).count:
            return finding("failed", f"{what}: {listing(names)}.", observed=names.count, limit=0, ranks=ranks)
    allowed, epochs = _Allowances(case, documents), planned_epochs(case)
    wrong = (
        _in_whole_epochs(documents, allowed, epochs) if epochs else _in_part_of_an_epoch(documents, allowed)
    )
    if wrong:
        return wrong.model_copy(update={"ranks": ranks})
    if epochs and case.expected.shuffles and _keeps_its_order(case, epochs):
        message = "Epochs 1 and 2 had the same order, though the data is to be shuffled."
        return finding("failed", message, observed="same order", limit="different orders", ranks=ranks)
    total, never = sum(documents.times.values()), documents.times.get(0, 0)
    if not epochs:
        return finding(
            "passed", f"{total - never} of {total} tokens were seen, in order, and none out of turn."
        )
    what = "that are set aside, or a remainder" if allowed.set_aside else "that are a remainder"
    remainder = f", but for {never} {what}" if never else ""
    message = f"Each of {total} tokens was seen once in each of {epochs} epoch(s), in order{remainder}."
    return finding("passed", message, observed=never, limit=allowed.left_out)


def _repeated_to_fill(case: CaseFacts, documents: Documents) -> int:
    """Where the data makes fewer sequences than one round takes, a sampler repeats some in each round."""
    sizes = [size for step in case.ranks()[0].steps for size in step.batch_sizes]
    taken = (case.expected.batch_size or max(sizes)) * case.plan.settings.data_parallel
    made = math.ceil(sum(documents.times.values()) / documents.limit)
    return max(taken - made, 0) * len(sizes)


def documents_sharded(case: CaseFacts) -> CheckResult:
    documents = documents_of(case)
    shared = documents.rounds.shared
    repeated = _repeated_to_fill(case, documents) if shared else 0
    if 0 < shared <= repeated:
        return finding("passed", f"The ranks shared only the {shared} sequence(s) that fill their batches.")
    if shared:
        message = f"{shared} sequence(s) went to several ranks at once."
        if repeated:
            return finding("not-run", f"{message} The data is too short to fill their batches. Add rows.")
        return finding("failed", message, observed=shared, limit=0, ranks=case.ranks())
    message = f"{case.plan.settings.data_parallel} data-parallel group(s) saw different sequences."
    return finding("passed", message, observed=0, limit=0)
