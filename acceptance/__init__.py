"""A release gate for training libraries."""

__version__ = "0.1.0"
