"""When a run is due to be saved."""

from __future__ import annotations

import numbers
import time
from datetime import timedelta

_ASKS_BETWEEN_SAVES = 3


class Schedule:
    """If it `counts`, the clock gives way to how often it was asked, so that two jobs save the same steps."""

    def __init__(self, interval: float | timedelta | None, *, counts: bool) -> None:
        seconds = interval.total_seconds() if isinstance(interval, timedelta) else interval
        if seconds is not None and (isinstance(seconds, bool) or not isinstance(seconds, numbers.Real)):
            raise TypeError(f"`interval` is a number of seconds or a timedelta, not {interval!r}.")
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"`interval` is a time from 0 on, not {interval!r}.")
        self._seconds, self._counts = seconds, counts
        self.restart()

    def restart(self) -> None:
        self._started, self._asks = time.monotonic(), 0

    def is_due(self) -> bool:
        if self._seconds is None:
            return False
        self._asks += 1
        return (
            self._asks >= _ASKS_BETWEEN_SAVES
            if self._counts
            else time.monotonic() - self._started >= self._seconds
        )
