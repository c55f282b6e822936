"""Released names."""

from acceptance.former import moved

__getattr__ = moved("pipeline.task_group", "", Crew="TaskGroup")
