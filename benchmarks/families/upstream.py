"""The families that the pinned stack really trains wrongly."""

FAULTS = {
    **dict.fromkeys(
        ("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small"),
        "the loss does not shift its labels, and ignores the number of tokens in the step",
    ),
    **dict.fromkeys(("gemma4", "gemma4_unified"), "under accumulation, the loss is a mean of means"),
}
