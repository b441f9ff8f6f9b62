"""A thread that keeps at some work, through outages, for as long as there is any."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from recordable.checkpoint.task import Task, shielded

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0
PATIENCE = 5.0
"""`finish` gives up at the first failure that comes this many seconds after it began."""


class Follower:
    """The main thread never takes its lock, so a signal handler may use it.

    Args:
        advance: Does a piece of the work, and returns whether there is more.
        on_outage: Is told the first failure of each series.
    """

    def __init__(self, advance: Callable[[], bool], on_outage: Callable[[Exception], None]) -> None:
        self._advance, self._on_outage = advance, on_outage
        self._changed = threading.Condition()
        self._is_wanted = self._is_running = False
        self._failure: Exception | None = None
        self._deadline = math.inf

    def wake(self) -> None:
        shielded(self._wake)

    def finish(self) -> Exception | None:
        """Wait until the work is done, or return the failure at which it was given up."""
        (task := Task(self._finish)).start()
        return task.result()

    def _wake(self) -> None:
        with self._changed:
            self._is_wanted, was_running, self._is_running = True, self._is_running, True
            self._changed.notify_all()
        if not was_running:
            try:
                threading.Thread(target=self._run, name="recordable-mirror", daemon=True).start()
            except RuntimeError:  # The interpreter is exiting.
                self._deadline = min(self._deadline, time.monotonic() + PATIENCE)
                self._run()

    def _finish(self) -> Exception | None:
        self._deadline = time.monotonic() + PATIENCE
        if self._failure:
            self._wake()
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running)
            self._deadline = math.inf
            return self._failure

    def _run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            has_more = self._attempt()
            with self._changed:
                if self._failure and time.monotonic() < self._deadline:
                    if not self._is_wanted:
                        self._changed.wait(pause if self._deadline == math.inf else min(pause, 1))
                    pause = min(2 * pause, LONGEST_PAUSE)
                elif self._failure or not (has_more or self._is_wanted):
                    self._is_running = False
                    self._changed.notify_all()
                    return
                else:
                    pause = FIRST_PAUSE

    def _attempt(self) -> bool:
        self._is_wanted = False
        try:
            has_more, self._failure = self._advance(), None
        except Exception as error:
            if self._failure is None:
                self._on_outage(error)
            has_more, self._failure = True, error
        return has_more
