"""Run calls on a few threads.

`concurrent.futures` refuses work once the interpreter starts to exit, which is just when a last
background save must still finish.
"""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from recordable.progress import SMALLEST_SHOWN, progress

T = TypeVar("T")
R = TypeVar("R")


def on_a_new_stack(function: Callable[[], R]) -> R:
    """Wait for a call on another thread, where the recursion limit counts from zero again."""
    results: list[R] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        done.set()

    done = threading.Event()
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), name="recordable")
    thread.start()
    try:
        thread.join()
    finally:
        done.wait()  # After a Ctrl-C too, so that no call outlives this one. A second `join` may not wait.
    if errors:
        raise errors[0]
    return results[0]


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], threads: int, shown: tuple[str, Sequence[int]] = ("", ())
) -> list[R]:
    """Map `function` over `items`. After an error nothing new starts, and no call outlives this one.

    `shown` is the label of a progress bar, and the bytes that each item counts for on it.
    """
    label, sizes = shown
    if sum(sizes) >= SMALLEST_SHOWN:
        with progress(label, sum(sizes)) as advance:

            def counted(pair: tuple[T, int]) -> R:
                result = function(pair[0])
                advance(pair[1])
                return result

            return in_parallel(counted, zip(items, sizes, strict=True), threads)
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

    further = min(threads, len(waiting)) - 1
    # Joining a non-daemon thread takes a lock of `threading`, which a signal handler's save would then wait for.
    helpers = [threading.Thread(target=work, name="recordable", daemon=True) for _ in range(further)]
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
