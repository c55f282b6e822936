"""Runs the trained model again, for the tasks and the analyses."""
