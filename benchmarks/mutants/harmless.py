"""Missed edits that leave a trainer as right as it was, by id. The labels are a language model's."""

HARMLESS: dict[str, str] = {}
