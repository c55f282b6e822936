"""Runs inside the candidate's environment, under another package name, and records facts.

It imports only the standard library, the stack under test and (relatively) itself.
"""
