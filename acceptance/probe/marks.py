"""What stands in a row's text for something else, for the probe and the planner alike."""

IMAGE = "<image>"
"""The place of the row's next image."""
