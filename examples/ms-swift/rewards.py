"""Registers the gate's built-in reward with ms-swift."""

from swift.rewards import ORM, orms
from train_acceptance import reward


class BuiltIn(ORM):
    def __call__(self, completions, **_others):
        return reward(completions)


orms["built_in"] = BuiltIn
