"""The processes that take part in a call. One process alone is a team too, so each path exists once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Team:
    """A team of one."""

    rank = 0
    size = 1
    is_collective = False

    def exchange(self, contribute: Callable[[], T], decide: Callable[[list[T]], Sequence[R]]) -> R:
        """Every rank contributes, rank 0 decides on an answer for each, and if any fails all raise."""
        return decide([contribute()])[0]

    def any(self, flag: bool) -> bool:
        return flag

    def for_background(self) -> Team:
        """The same processes, with a channel of their own that another thread may use."""
        return self

    def close(self) -> None:
        """Give up a channel from `for_background`."""

    def lead(self, decide: Callable[[], R]) -> R:
        """Rank 0 acts, and all get its result."""
        return self.exchange(lambda: None, lambda _: [decide()] * self.size)

    def together(self, act: Callable[[], R]) -> R:
        """Every rank acts and keeps its own result, once all have succeeded."""
        results: list[R] = []
        self.exchange(lambda: results.append(act()), lambda done: done)
        return results[0]


def team_for(distributed: bool) -> Team:
    if not distributed:
        return Team()
    from recordable.distributed.group import world

    return world()


def world_size() -> int:
    dist: Any = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1
