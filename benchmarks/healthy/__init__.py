"""Trains with healthy stacks, and reports every false alarm."""
