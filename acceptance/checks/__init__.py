"""The judge: pure functions from evidence to results."""
