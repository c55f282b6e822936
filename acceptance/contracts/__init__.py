"""The documents that a run reads and writes, as pydantic models."""
