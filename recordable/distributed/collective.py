"""The processes that take part in a call. One process alone is a collective too, so most code serves both."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Collective:
    """A collective of one. With several ranks, an error in `on_all` or `on_rank0` is raised on all of them."""

    rank = 0
    size = 1
    is_collective = False

    def on_all(self, function: Callable[..., T], *arguments: Any) -> T:
        """Every rank calls it and keeps its own result, once all have succeeded."""
        return function(*arguments)

    def on_rank0(self, function: Callable[..., T], *arguments: Any) -> T:
        """Rank 0 calls it, and all get its result."""
        return function(*arguments)

    def scatter(self, function: Callable[..., Sequence[T]], *arguments: Any) -> T:
        """Rank 0 calls it, and each rank gets its own item of the result."""
        return function(*arguments)[0]

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        return [value]

    def any(self, flag: bool) -> bool:
        return flag

    def for_background(self) -> Collective:
        """Return the same processes, with a channel of their own that another thread may use."""
        return self

    def close(self) -> None:
        """Give up a channel from `for_background`."""


def world_size() -> int:
    return dist.get_world_size() if (dist := _initialized()) else 1


def rank() -> int:
    return dist.get_rank() if (dist := _initialized()) else 0


def _initialized() -> Any:
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None
