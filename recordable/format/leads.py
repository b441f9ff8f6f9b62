"""Which things lead to one of some kind, in a graph with shared parts and cycles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any


class Leads:
    """It looks at each thing once, however many of those that it is asked about share that thing.

    `inside` gives what a thing holds, or None if the thing is itself of the kind.
    """

    def __init__(self, inside: Callable[[Any], Iterable[Any] | None]) -> None:
        self._inside = inside
        self._seen: dict[int, Any] = {}
        self._leading: set[int] = set()

    def __call__(self, start: Any) -> bool:
        if id(start) not in self._seen:
            self._explore(start)
        return id(start) in self._leading

    def doubt(self) -> None:
        """Look again at all that led somewhere, since some things are no longer of the kind."""
        while self._leading:
            del self._seen[self._leading.pop()]

    def _explore(self, start: Any) -> None:
        new, found = {id(start): start}, []
        waiting, edges = [start], list[int]()
        while waiting:
            key = id(thing := waiting.pop())
            if (inside := self._inside(thing)) is None:
                found.append(key)
            for inner in inside or ():
                edges += (inner_key := id(inner)), key
                if inner_key in self._leading:
                    found.append(key)
                elif inner_key not in new and inner_key not in self._seen:
                    new[inner_key] = inner
                    waiting.append(inner)
        self._seen |= new
        if found:
            self._spread(found, zip(edges[::2], edges[1::2], strict=True))

    def _spread(self, found: list[int], edges: Iterable[tuple[int, int]]) -> None:
        holders = defaultdict[int, list[int]](list)
        for inner, holder in edges:
            holders[inner].append(holder)
        while found:
            if (key := found.pop()) not in self._leading:
                self._leading.add(key)
                found += holders[key]
