"""Find the item that `show --at` means."""

from __future__ import annotations

import difflib
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from recordable.errors import NotFoundError
from recordable.logs import listed
from recordable.outline.items import Item
from recordable.outline.visible import visible
from recordable.paths import Selector, TreePath, show, split

_MOST_CANDIDATES, _MOST_OF_ONE_ITEM = 20_000, 1000


def item_at(root: Item, at: Selector) -> Item:
    """As for the `at` of `load`, dots and stars count only if the path matches nothing as it stands."""
    paths = at.find(root, _below)
    if len(paths) > 1:
        problem = f"'{at}' matches {listed(list(map(show, paths)))}."
        raise NotFoundError(problem, path=str(at), remedy="Name one of them.")
    if not paths or len(split(paths[0])) > len(split(at.parts)):  # It may be just the start of a dotted key.
        raise NotFoundError(f"'{at}' matches nothing.", path=str(at), remedy=_advice(root, at))
    item = root
    for key in paths[0]:
        item = _below(item)[key]
    return item.resolved


def _below(item: Item) -> Mapping[Hashable, Item]:
    """The tree shows the entries of a lone `state_dict` right below its object, so a path may skip that step."""
    holder, _ = visible(item := item.resolved, with_layers=True)
    return item.children if holder is item else {**holder.children, **item.children}


def _advice(root: Item, at: Selector) -> str:
    wanted = show(split(at.parts))
    known = list(islice(map(show, _paths(root)), _MOST_CANDIDATES))
    deeper = [path for path in known if path.endswith(f"/{wanted}")]
    if close := deeper[:3] or difflib.get_close_matches(wanted, known, cutoff=0.75):
        return f"Did you mean {' or '.join(close)}?"
    item, depth = root, 0
    with suppress(NotFoundError):
        while depth < len(at.parts):
            item, depth = _below(item)[at.pick(depth, _below(item))], depth + 1
    keys = list(map(str, visible(item.resolved, with_layers=True)[1]))
    return f"The entries of {show(at.parts[:depth])} are {listed(keys)}." if keys else "Check the path."


def _paths(root: Item) -> Iterator[TreePath]:
    """The shortest come first. What has several is entered only by the shortest."""
    queue, seen = deque([(root.path, root)]), {root}
    while queue:
        path, item = queue.popleft()
        yield from ((*path, key) for key in islice(item.entries, _MOST_OF_ONE_ITEM))
        for each in item.branches():
            if each.resolved not in seen and not (each.is_restating and item.is_module):
                seen.add(each.resolved)
                queue.append(((*path, each.path[-1]), each.resolved))
