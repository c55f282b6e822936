"""What the gate offers a script: `from train_acceptance import reward`."""

from typing import Any

calls = 0
"""A script that never calls the built-in reward has one of its own, which the case must name."""


def reward(completions: list[Any], **_others: Any) -> list[float]:
    """Rewards letters, and ending early. Two random completions are hardly ever rewarded alike."""
    global calls
    calls += 1
    rewards = []
    for completion in completions:
        text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
        letters = sum(character.isascii() and character.isalpha() for character in text)
        rewards.append(letters / 4 - len(text) / 17)
    return rewards
