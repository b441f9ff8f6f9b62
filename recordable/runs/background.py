"""One piece of work at a time on another thread, whose failure is never lost."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, to run after it.
import contextvars
import os
import sys
import threading
import traceback
from collections.abc import Callable


class Task:
    def __init__(self, work: Callable[[], None]) -> None:
        self._done = threading.Event()  # Unlike `Thread.join`, waiting on it survives a Ctrl-C.
        self._error: BaseException | None = None
        self._process = os.getpid()
        _unreported.add(self)
        thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run, work), daemon=False)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting.
            self._run(work)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            _unreported.discard(self)
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    @property
    def is_done(self) -> bool:
        """In a forked child the thread does not exist, and its outcome is the parent's business."""
        return self._done.is_set() or os.getpid() != self._process

    def join(self) -> None:
        while not self.is_done:
            self._done.wait(0.2)

    def raise_error(self) -> None:
        _unreported.discard(self)
        if self._error and os.getpid() == self._process:
            raise self._error


_unreported: set[Task] = set()


def _join_all() -> None:
    for task in list(_unreported):
        task.join()


@atexit.register
def _fail_if_a_save_was_lost() -> None:
    """Nobody is left to raise to, and a scheduler must not take this job for a success."""
    _join_all()
    has_failed = False
    for task in list(_unreported):
        try:
            task.raise_error()
        except BaseException:
            message = "recordable: a background save failed, and the program ended without waiting for it."
            print(message, file=sys.stderr)
            traceback.print_exc()
            has_failed = True
    if has_failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


# Cloud clients resolve host names on executors, which stop before ordinary `atexit` hooks run.
getattr(threading, "_register_atexit", atexit.register)(_join_all)
