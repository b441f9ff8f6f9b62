"""How often to try, and how long to bear a silent server."""

from __future__ import annotations

import math
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from stores.remedy import with_remedy
from stores.remote import faults
from stores.remote.faults import LastingError, SourceError
from stores.remote.traffic import StalledError, Watch, watching

Result = TypeVar("Result")

VARIABLE = "RECORDABLE_STALL_TIMEOUT"
DEFAULT_TIMEOUT = 300.0

BRIEF_ATTEMPTS = 25
"""A store that has given up stays impatient for as long as so many brief attempts take, one after another."""


def stall_timeout() -> float:
    text = os.environ.get(VARIABLE)
    try:
        seconds = float(text or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{VARIABLE} must be a positive number of seconds, such as 300, not {text!r}")
    return seconds


class Patience:
    """Shares out a store's stall timeout: four attempts get a fifth each, and the rest is for clearing up.

    A save that fails goes on to cancel uploads and delete files, and its other threads have work queued.
    So once one request has been given up, the others get a single, brief attempt for a while.
    """

    def __init__(self, read_timeout: float | None = None) -> None:
        self._total = stall_timeout()
        self._full = read_timeout or self._total / 5
        self._brief = min(self._full, max(self._total / 50, 1.0), DEFAULT_TIMEOUT / 50)
        self._brief_until = -math.inf

    def persist(self, attempt: Callable[[], Result]) -> Result:
        """Repeat an attempt, with growing pauses, for as long as its faults look like passing ones."""
        pauses, silence = iter(faults.PAUSES), 0.0
        deadline = None
        while True:
            watch = Watch(self._limit)
            try:
                return _watched(attempt, watch)
            except Exception as error:
                if not faults.is_passing(error):
                    raise
                silence += watch.stalled_for
                deadline = deadline + watch.stalled_for if deadline else time.monotonic() + faults.PATIENCE
                pause = next(pauses, None)
                if pause is None or time.monotonic() > deadline or (silence and not self._bears(silence)):
                    raise self._give_up(error, silence) from None
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # the global generator is the user's

    def _has_given_up(self) -> bool:
        return time.monotonic() < self._brief_until

    def _limit(self, watch: Watch) -> float:
        return self._brief if watch.stalled_for or self._has_given_up() else self._full

    def _bears(self, silence: float) -> bool:
        """Whether there is time for another silent attempt."""
        return not self._has_given_up() and silence + self._full <= 0.85 * self._total

    def _give_up(self, error: Exception, silence: float) -> OSError:
        if silence and not self._has_given_up():
            self._brief_until = time.monotonic() + BRIEF_ATTEMPTS * self._brief
        if isinstance(error, StalledError):
            return with_remedy(
                LastingError(f"the server took and sent no data for {silence:.3g} s"),
                f"Check the network, or set {VARIABLE} (now {self._total:g} s) to wait longer.",
            )
        return LastingError(f"still failing after several attempts: {faults.summary(error)}")


def _watched(attempt: Callable[[], Result], watch: Watch) -> Result:
    """After a stall, no outcome counts: clients turn errors into "not found", or into an empty listing."""
    try:
        with watching(watch):
            result = attempt()
    except Exception as error:
        if not watch.stalled_for or isinstance(error, LastingError | SourceError):
            raise
    if watch.stalled_for:
        raise StalledError
    return result
