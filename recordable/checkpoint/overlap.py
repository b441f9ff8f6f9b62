"""Send requests that do not depend on each other at once, so that together they cost one round trip."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from recordable.checkpoint.parallel import in_parallel
from stores import Location

A = TypeVar("A")
B = TypeVar("B")


def both(place: Location, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """On a disk the two run in turn, since a thread would cost more than it saves."""
    calls: list[Callable[[], Any]] = [first, second]
    one, other = in_parallel(operator.call, calls, 1 if place.local_path else place.store.threads)
    return one, other
