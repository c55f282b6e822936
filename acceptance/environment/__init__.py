"""Candidates, and the environments they are installed into."""
