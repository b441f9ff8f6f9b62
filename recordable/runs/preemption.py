"""Turning a scheduler's signal into a flag, and keeping data workers alive until the loop has saved."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any

from recordable.errors import UnsupportedError


class Preemption:
    """Until `close`, each of `signals` sets `requested` and does nothing else."""

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        _require_main_thread("Watching signals")
        self.requested = False
        self._previous: dict[signal.Signals, Any] = {}
        for number in dict.fromkeys(signals):
            try:
                self._previous[number] = signal.signal(number, self)
            except (OSError, TypeError, ValueError) as error:
                self.close()
                raise UnsupportedError(
                    f"Cannot watch {number!r}: it is not a signal that a process can catch.",
                    remedy="Schedulers usually warn with signal.SIGTERM or signal.SIGUSR1.",
                ) from error

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.requested = True

    def close(self) -> None:
        """Put the previous handlers back. `requested` keeps its value."""
        while self._previous:
            _require_main_thread("Putting signal handlers back")
            number, handler = self._previous.popitem()
            # None stands for a handler installed from C, which Python cannot reinstall.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _require_main_thread(action: str) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise UnsupportedError(
            f"{action} works only on the main thread, and this is {threading.current_thread().name!r}.",
            remedy="Do it on the main thread; any thread can read the flag.",
        )


@contextmanager
def children_shielded(start_method: str | None) -> Iterator[None]:
    """Processes started inside have the watched signals blocked from birth, and must call `obey_parent`.

    A scheduler signals every process of a job, and a dead worker raises in the training loop. A handler
    would not do: torch replaces a worker's SIGTERM handler, and a spawned one has none while it imports.
    """
    watched = {number for number in signal.Signals if isinstance(signal.getsignal(number), Preemption)}
    # A fork server would pass the block on to unrelated processes, which nothing could then terminate.
    if not watched or start_method == "forkserver" or sys.platform != "linux":
        yield
        return
    if start_method == "spawn":
        resource_tracker.ensure_running()  # Starting it unblocks SIGTERM, so get that over with.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_parent() -> None:
    """In a shielded process, still exit on the parent's SIGTERM: that is how it stops its workers."""
    parent = multiprocessing.parent_process()
    if sys.platform != "linux" or parent is None:
        return

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)  # As torch's own handler does; any other status is reported as a crash.

    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        threading.Thread(target=listen, name="recordable-obey-parent", daemon=True).start()
