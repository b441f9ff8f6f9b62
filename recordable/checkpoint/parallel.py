"""Run calls on a few threads.

`concurrent.futures` refuses work once the interpreter starts to exit, which is just when a last
background save must still finish.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Map `function` over `items`. After an error nothing new starts, and no call outlives this one."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        except BaseException as error:
            errors.append(error)

    helpers = [
        threading.Thread(target=work, name="recordable") for _ in range(min(threads, len(waiting)) - 1)
    ]
    try:
        for helper in helpers:
            try:
                helper.start()
            except RuntimeError:  # No more threads can be had; the ones that run do the work.
                break
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            if helper.is_alive():
                helper.join()
    if errors:
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
    return [results[index] for index in range(len(results))]
