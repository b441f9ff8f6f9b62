"""Excluded data that the target also holds in another place, as a trainer holds a part of a config.

It is filled in place, so restoring it there would undo the exclusion. The accounting does not know of this, and
so reports the other place if it is not as it was saved.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from recordable.engine.live import PLAIN, children_of, entries_of, holds_weights, is_array, is_immutable
from recordable.paths import TreePath
from recordable.selection import Selection


class SharedExclusions:
    def __init__(self, selection: Selection, target: object = None) -> None:
        self._selection = selection
        self._found = list(_concerned(target, selection))  # This keeps their ids in use.
        self._homes = defaultdict[int, list[TreePath]](list)
        """By the id of an object, the paths under which the exclusions know it."""
        for value, path in self._found:
            if not isinstance(value, tuple):  # Constants are shared by chance.
                self._homes[id(value)].append(path)
        self._other_places: dict[TreePath, list[TreePath]] = {}

    def note(self, live: object, path: TreePath) -> None:
        """Note that the match has come to a live object by this path."""
        if homes := [each for each in self._homes.get(id(live), ()) if each != path]:
            self._other_places[path] = homes

    def covers(self, path: TreePath) -> bool:
        """Whether what is at the path is excluded under another one."""
        return bool(self._other_places) and any(
            self._selection.excludes((*home, *path[depth:]))
            for depth in range(len(path) + 1)
            for home in self._other_places.get(path[:depth], ())
        )


def _concerned(target: object, selection: Selection) -> Iterator[tuple[object, TreePath]]:
    """Yield the objects on the way to each exclusion, and the data in it. Tied weights stay tied."""
    stack: list[tuple[object, TreePath, set[int]]] = [(target, (), set())]
    excluded: set[int] = set()
    while stack:
        value, path, holders = stack.pop()
        selectors = [each for each in selection.exclude if each.agrees_with(path)]
        if not selectors or id(value) in holders or is_array(value) or is_immutable(value):
            continue
        if any(each.covers(path) for each in selectors):
            if id(value) in excluded or holds_weights(value):
                continue
            excluded.add(id(value))
            parts = _own_parts(value)
        else:
            holders, parts = holders | {id(value)}, entries_of(value) or children_of(value)
        yield value, path
        stack += [(each, (*path, key), holders) for key, each in parts.items() if type(each) not in PLAIN]


def _own_parts(value: object) -> Mapping[Any, Any]:
    """Any other object, such as a logger that was given the config, may merely refer to its attributes."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace)
    return children_of(value) if is_record else entries_of(value) or {}
