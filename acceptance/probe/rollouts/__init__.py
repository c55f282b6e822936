"""The completions that a policy was trained on: where they came from, their groups, and their rewards."""
