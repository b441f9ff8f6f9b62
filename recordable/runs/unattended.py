"""Work that nobody is waiting for. It is finished at exit, and no failure of it is lost."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, to run after it.
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from recordable.logs import held_warnings, warn
from recordable.runs.write_queue import WriteQueue

to_finish: set[Callable[[], None]] = set()
"""Each is called at exit, once all saves are over. It hands what goes wrong to its `Failures`."""

_unreported: set[Failures] = set()


class Failures:
    """Those of one `Run`'s threads, each raised once: by the next call on the `Run`, or at exit."""

    def __init__(self) -> None:
        self._errors: list[tuple[int, BaseException]] = []

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Around a thread's work. Its warnings follow it, since the program may turn them into errors."""
        messages: list[str] = []
        try:
            with held_warnings(messages):
                yield
        except BaseException as error:
            self._keep(error)
        for message in messages:
            self.warn(message)

    def warn(self, message: str) -> None:
        try:
            with held_warnings(None):
                warn(message)
        except Warning as error:
            self._keep(error)

    def raise_first(self) -> None:
        _unreported.discard(self)
        while self._errors:
            process, error = self._errors.pop(0)
            if self._errors:
                _unreported.add(self)
            if process == os.getpid():  # Otherwise it is the business of this one's parent.
                raise error

    def _keep(self, error: BaseException) -> None:
        # A real failure comes before the warnings that were kept earlier.
        self._errors.insert(len(self._errors) if isinstance(error, Warning) else 0, (os.getpid(), error))
        _unreported.add(self)


def _finish_all() -> None:
    WriteQueue.wait_for_all()
    while to_finish:
        to_finish.pop()()


@atexit.register
def _fail_if_a_save_was_lost() -> None:
    """Nobody is left to raise to, and a scheduler must not take this job for a success."""
    _finish_all()
    has_failed = False
    while _unreported:
        try:
            _unreported.pop().raise_first()
        except BaseException:
            message = (
                "recordable: a background save failed, or a copy to a mirror, and nothing was waiting for it."
            )
            print(message, file=sys.stderr)
            traceback.print_exc()
            has_failed = True
    if has_failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _before_threads_end() -> None:
    """Cloud clients resolve host names on executors, which stop before `atexit` hooks run."""
    if multiprocessing.parent_process():  # A forked one runs no such hooks.
        _fail_if_a_save_was_lost()
    else:
        _finish_all()


getattr(threading, "_register_atexit", atexit.register)(_before_threads_end)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=to_finish.clear)
