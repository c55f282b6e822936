"""Modules that a user's script can import by their own names."""
