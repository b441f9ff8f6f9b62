"""An excluded config that the target also holds in another place, as a model holds `cfg.model`.

It is filled in place, so restoring it there would undo the exclusion. The accounting does not know of this, and
so reports the other place if it is not as it was saved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from recordable.engine.live import entries_of
from recordable.engine.registry import codec_for
from recordable.format.nodes import PLAIN
from recordable.paths import TreePath
from recordable.selection import Selection


class SharedExclusions:
    def __init__(self, selection: Selection, target: object = None) -> None:
        self._selection = selection
        self._homes = defaultdict[int, list[TreePath]](list)
        """By the id of a config or a part of one, the paths under which the exclusions know it."""
        for config, path in _configs(target, selection):
            self._homes[id(config)].append(path)
        self._other_places: dict[TreePath, list[TreePath]] = {}

    def note(self, live: object, path: TreePath) -> None:
        """Note that the match has come to a live object by this path."""
        if id(live) in self._homes and (homes := [each for each in self._homes[id(live)] if each != path]):
            self._other_places[path] = homes

    @property
    def are_in_use(self) -> bool:
        return bool(self._other_places)

    def covers(self, path: TreePath) -> bool:
        """Whether what is at the path is excluded under another one."""
        return bool(self._other_places) and any(
            self._selection.excludes((*home, *path[depth:]))
            for depth in range(len(path) + 1)
            for home in self._other_places.get(path[:depth], ())
        )


def _configs(target: object, selection: Selection) -> Iterator[tuple[object, TreePath]]:
    """Yield those that an exclusion names or passes through, and their parts. No other excluded data is read."""
    stack: list[tuple[object, TreePath]] = [(target, ())]
    seen: set[int] = set()
    while stack:
        value, path = stack.pop()
        if not (selectors := [each for each in selection.exclude if each.agrees_with(path)]):
            continue
        if codec_for(type(value)).is_config:
            yield value, path
        elif id(value) in seen or not isinstance(value, dict) or any(each.covers(path) for each in selectors):
            continue
        seen.add(id(value))
        parts = entries_of(value) or {}
        stack += [(each, (*path, key)) for key, each in parts.items() if type(each) not in PLAIN]
