"""The families that the pinned stack really trains wrongly."""

_LIKE_BART = "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart trocr whisper"
FAULTS = {
    **dict.fromkeys(
        _LIKE_BART.split(),
        "the loss does not shift its labels, and ignores the number of tokens in the step",
    ),
    **dict.fromkeys(("gemma4", "gemma4_unified"), "under accumulation, the loss is a mean of means"),
    "youtu": "loading zeroes the pad token's row of the embedding, and so of the tied head",
}
