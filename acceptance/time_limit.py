"""Gives up on a call that nothing can interrupt."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

Answer = TypeVar("Answer")


def within(
    seconds: float, call: Callable[[], Answer], advanced: Callable[[], bool] = lambda: False
) -> Answer:
    """Raises TimeoutError after `seconds`, unless the call has `advanced` and so earned as long again."""
    answer: futures.Future[Answer] = futures.Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    # An executor's threads are joined at exit, which would wait for the call all the same.
    threading.Thread(target=work, daemon=True).start()
    while not futures.wait([answer], seconds).done:
        if not advanced():
            raise TimeoutError
    return answer.result()
