"""Tells the probe's own failures from the trainer's, where the two share a stack."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MARK = "raised_by_the_probe"


def lacks_memory(error: Exception) -> bool:
    words = "out of memory|allocate memory|enough memory"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error)))


def as_own(error: Exception) -> None:
    setattr(error, _MARK, True)


def own_work(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For what the trainer calls unknowingly, and what runs none of the trainer's code."""

    @functools.wraps(function)
    def marked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # A kernel's fault is raised at the next wait for the GPU, whoever waits.
            delayed = any(words in str(error) for words in ("CUDA error", "NCCL", "by peer"))
            if not delayed or "out of memory" in str(error):
                as_own(error)
            raise

    return marked


def is_own(error: BaseException | None) -> bool:
    """Also where the trainer caught it, and raised another."""
    return error is not None and (
        getattr(error, _MARK, False) or is_own(error.__cause__ or error.__context__)
    )
