"""Work on another thread, where neither Ctrl-C nor a signal handler can cut in.

Both strike the main thread between any two of its instructions, and a handler may itself save. So whatever takes a
lock, or has to finish once begun, runs as a `Task`, and the main thread only waits for it.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from recordable import progress
from recordable.logs import held_warnings, warn

T = TypeVar("T")

_TICK = 0.1


class Task(Generic[T]):
    """One call, made once, however often it is started or its starter interrupted. With no `work` it is done."""

    def __init__(self, work: Callable[[], T] | None) -> None:
        self._unclaimed = [(contextvars.copy_context(), work)] if work else []
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._warnings: list[str] = []
        self._is_done = work is None
        # An `Event` has a lock inside, which a waiter could be caught holding.
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="recordable", daemon=False).start()
        except RuntimeError:  # The interpreter is exiting.
            self._run()

    def join(self) -> None:
        while not self._is_done:
            if self._running.acquire(timeout=_TICK):
                self._running.release()
            elif self._unclaimed:
                self.start()

    def result(self) -> T:
        """Wait, then give the call's warnings on this thread, and return or raise what it did."""
        self.join()
        while self._warnings:
            warn(self._warnings.pop(0))
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def _run(self) -> None:
        with suppress(IndexError):  # Another thread has claimed it.
            context, work = self._unclaimed.pop()
            context.run(self._call, work)

    def _call(self, work: Callable[[], T]) -> None:
        try:
            with held_warnings(self._warnings):
                self._results.append(work())
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._is_done = True
            self._running.release()


def shielded(work: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
    """Make a call off the main thread. If the wait is interrupted, `cancel` it and wait for its end."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    task = Task(progress.as_if_here(work))
    try:
        task.start()
        task.join()
    except BaseException:
        cancel()
        task.join()
        raise
    return task.result()
