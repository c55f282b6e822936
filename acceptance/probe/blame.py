"""Tells the probe's own failures from the trainer's, where the two share a stack."""

import functools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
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


def _is_untraceable_probe(error: BaseException) -> bool:
    """Under `fullgraph`, the compiler has met an observer that had to stand inside the graph."""
    return type(error).__module__.startswith("torch._dynamo") and str(Path(__file__).parent) in str(error)


def is_own(error: BaseException | None) -> bool:
    """Also where the trainer caught it, and raised another."""
    if error is None:
        return False
    is_marked = getattr(error, _MARK, False) or _is_untraceable_probe(error)
    return is_marked or is_own(error.__cause__ or error.__context__)


def files_in(error: BaseException | None) -> Iterator[str]:
    """The files of an error's traceback, outermost first, and then those of its causes."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _line in traceback.walk_tb(error.__traceback__):
            yield frame.f_code.co_filename
        error = error.__cause__ or error.__context__


def candidates_in(error: BaseException, candidate_files: Mapping[str, str]) -> list[str]:
    return sorted({candidate_files[file] for file in files_in(error) if file in candidate_files})


class NotUnderstoodError(Exception):
    """The probe has no way to measure something in this job. Its message says why, and what to do."""


class RefusedSettingError(Exception):
    """A library does not take what a recipe handed it on the case's behalf."""


@contextmanager
def handing_over(what: str) -> Iterator[None]:
    """Around a call that only validates the case's settings. A refusal is then not held against the wheel."""
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        refusal = RefusedSettingError(f"the case's {what} is refused: {error}")
        as_own(refusal)
        raise refusal from error
