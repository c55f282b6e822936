"""Lets a launch start from a process that has made an earlier launch's imports."""
