"""Objects that link to each other in a long chain, and that one container also holds side by side.

An object is stored where it is first met, so such a chain would nest as deeply as it is long. Once the walk is
deep, it refers ahead to the item of that container instead.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from recordable.engine.builder import Fields, RecordBuilder, Seen
from recordable.engine.live import PLAIN, entries_of, reachable
from recordable.errors import UnsupportedError
from recordable.format.strict_json import MAX_DEPTH
from recordable.paths import TreePath, show

DEEP = MAX_DEPTH // 2
_FEWEST_ITEMS = 10


class _Mention(NamedTuple):
    obj: object
    builder: RecordBuilder
    path: TreePath
    node: Fields


class Chains:
    def __init__(self) -> None:
        self.roots: list[object] = []
        self.mentions: list[_Mention] = []

    def refer_ahead(
        self, obj: object, holder: object, builder: RecordBuilder, path: TreePath
    ) -> Fields | None:
        """Return a node for `resolve` to complete, unless the object is best stored right here."""
        if self._homes.get(id(obj), holder) is holder:
            return None
        self.mentions.append(mention := _Mention(obj, builder, path, {"$": "ref"}))
        return mention.node

    def resolve(self, stored: Mapping[int, Seen]) -> None:
        for obj, builder, path, node in self.mentions:
            if (seen := stored.get(id(obj))) is None:  # Its container was left out.
                raise too_deep(path)
            node.update(builder.reference(seen.builder, seen.node))

    @functools.cached_property
    def _homes(self) -> dict[int, object]:
        """By the id of each object, the largest container that has it as an item or a key."""
        containers: list[Any] = [
            each
            for each in reachable(self.roots, enters_state=True)
            if isinstance(each, list | tuple | deque | dict | set | frozenset) and len(each) >= _FEWEST_ITEMS
        ]
        return {
            id(item): container
            for container in sorted(containers, key=len)
            for entry in (entries_of(container) or {}).items()
            for item in entry
            if type(item) not in PLAIN
            and not isinstance(item, tuple)  # A short one is stored at each mention.
        }


def too_deep(path: Sequence[Hashable]) -> UnsupportedError:
    return UnsupportedError(
        f"{show(path)} nests over {MAX_DEPTH} levels deep.",
        path=show(path),
        remedy="Flatten it. If it is a chain of objects, also put them all in one list.",
    )
