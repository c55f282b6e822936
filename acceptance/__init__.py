"""A release gate for training libraries."""
