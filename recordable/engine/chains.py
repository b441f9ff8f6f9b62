"""Objects that link to each other in a long chain, and that one container also holds side by side.

An object is stored where it is first met, so such a chain would nest as deeply as it is long. Once the walk is
deep, it refers ahead to the item of that container instead. If the container turns out to be left out, the item
is stored at its first mention.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeGuard

from recordable.engine.builder import Fields, RecordBuilder, Seen
from recordable.engine.leeway import Gaps
from recordable.engine.live import chooses_state, held_by
from recordable.engine.registry import codec_for
from recordable.errors import UnsupportedError
from recordable.format.strict_json import MAX_DEPTH
from recordable.paths import TreePath, show

_FEWEST_ITEMS = 10
_NEAR_THE_TOP = 6
_CONTAINERS = (list, tuple, deque, dict, OrderedDict, defaultdict, set, frozenset)


class Mention(NamedTuple):
    """A reference ahead, with all that it takes to store the object there after all."""

    obj: object
    node: Fields
    builder: RecordBuilder
    path: TreePath
    depth: int
    gaps: Gaps
    splits_records: bool


class Chains:
    def __init__(self) -> None:
        self.deep: float = MAX_DEPTH // 2
        """The depth from which the walk refers ahead."""
        self.roots: list[object] = []
        self.mentions: list[Mention] = []
        self._items: dict[int, tuple[object, set[int]]] = {}

    def has_a_better_place(self, obj: object, around: Sequence[object]) -> bool:
        """`around` are the objects that are being encoded, the innermost last."""
        holders = (each for each in around if _is_long(each) and id(obj) in self._items_of(each))
        home = self._homes.get(id(obj)) or next(holders, None)
        return home is not None and home is not around[-1]

    def resolve(self, stored: Mapping[int, Seen]) -> Iterator[Mention]:
        """Complete the references, and make no more. Yield those whose objects were not stored after all."""
        self.deep = math.inf
        for mention in self.mentions:
            if seen := stored.get(id(mention.obj)):
                mention.node.update(mention.builder.reference(seen.builder, seen.node))
            else:
                yield mention

    @functools.cached_property
    def _homes(self) -> dict[int, object]:
        """By the id of each item, the largest of the containers near the top that nothing leaves out on purpose."""
        level = {id(each): each for each in self.roots}
        near = dict(level)
        for _ in range(_NEAR_THE_TOP):
            below = (held_by(each, enters_state=True) for each in level.values() if _stores_all(type(each)))
            level = {id(each): each for held in below for each in held if id(each) not in near}
            near |= level
        containers = sorted(filter(_is_long, near.values()), key=len)
        return {item: container for container in containers for item in self._items_of(container)}

    def _items_of(self, container: object) -> set[int]:
        """The ids of its items and keys. A tuple may be stored anew at each mention, and so is left out."""
        if id(container) not in self._items:
            items = {id(each) for each in held_by(container) if not isinstance(each, tuple)}
            self._items[id(container)] = container, items
        return self._items[id(container)][1]


def _is_long(value: Any) -> TypeGuard[Sized]:
    return type(value) in _CONTAINERS and len(value) >= _FEWEST_ITEMS


def _stores_all(cls: Any) -> bool:
    """Whether nothing that its objects hold is left out on purpose."""
    return cls in _CONTAINERS or (codec_for(cls).tag == "object" and not chooses_state(cls))


def too_deep(path: Sequence[Hashable]) -> UnsupportedError:
    return UnsupportedError(
        f"{show(path)} nests over {MAX_DEPTH} levels deep.",
        path=show(path),
        remedy="Flatten it. If it is a chain of objects, also put them all in one list.",
    )
