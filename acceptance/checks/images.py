"""Did each row reach the model with its own images, and do they act on that row alone?"""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing, severity
from acceptance.contracts.verdict import CheckResult

_FINDINGS = {
    "misprocessed": "The processor's pixels are not those that its settings describe",
    "other_pixels": "Rows reach the model without their own pixels, as the model's processor makes them",
    "miscounted": "Sequences have another number of image tokens than their images take",
    "supervised": "Image tokens are supervised",
    "mistyped": "The token types do not mark the image tokens",
    "misplaced": "The positions are not those of the text and the images' grids",
}
_LEAST_EFFECT = 10
"""How many times more than any other logits those after an image must move."""


@check("data.images", "standard", "rows", "images", applies="supervision whole_sequences", for_images=True)
def data_images(case: CaseFacts) -> CheckResult:
    images = case.each("images", lambda facts: facts.images)
    for kind, what in _FINDINGS.items():
        wrong = {rank: facts.found[kind] for rank, facts in images.items() if facts.found[kind].count}
        for names in wrong.values():
            return finding("failed", f"{what}: {listing(names)}.", observed=names.count, limit=0, ranks=wrong)
    rows = sum(facts.rows for facts in images.values())
    if not rows:
        raise NotRunError(
            "No row with images was recognised in the steps that are kept. Put such rows among the first, "
            "and let their text differ."
        )
    message = f"{rows} row(s) had their own pixels and the right positions, and no image token is supervised."
    return finding("passed", message, observed=0, limit=0)


@check(
    "model.images",
    "smoke",
    "image_reach",
    tolerance=(1e-4, 5e-3, 3e-2),
    applies="given_model whole_sequences",
    waivable=True,
    for_images=True,
)
def model_images(case: CaseFacts) -> CheckResult:
    reach, limit = case.each("image_reach", lambda facts: facts.image_reach), case.tolerance("model.images")
    worst = max((one.other for one in reach.values()), key=severity)
    if leaking := [rank for rank, one in reach.items() if exceeds(one.other, limit)]:
        message = "An image changes the logits of another row, or those of the text before it."
        return finding("failed", message, observed=worst, limit=limit, ranks=leaking)
    if blind := [rank for rank, one in reach.items() if not one.own > _LEAST_EFFECT * one.other]:
        message = "The logits after an image stay as they are when the image changes."
        return finding("failed", message, observed=reach[blind[0]].own, limit=0, ranks=blind)
    message = "An image changes the logits that follow it in its row, and no others."
    return finding("passed", message, observed=worst, limit=limit)
