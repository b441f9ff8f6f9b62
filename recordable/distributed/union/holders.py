"""Note what only some ranks held, so that a restore can give each its own part back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from recordable.distributed.union.graph import Graph
from recordable.distributed.union.likeness import key_of
from recordable.format.holders import Mixture, as_runs
from recordable.paths import TreePath, show


class Holders:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._holders: dict[int, tuple[Any, dict[Hashable, frozenset[int]]]] = {}
        self._attributes: list[tuple[Any, TreePath, Sequence[tuple[frozenset[int], Any]]]] = []
        self._mixed: dict[tuple[int, Mixture], tuple[Any, TreePath]] = {}

    def note_key(self, base: Any, key: Hashable, holders: Sequence[Any], *, is_partial: bool) -> None:
        """Of the containers that are being united into `base`, these have the key."""
        earlier = self._holders.get(id(base), (base, {}))[1].get(key)
        if is_partial or earlier:
            ranks = (earlier if earlier and each is base else self._graph.ranks_of(each) for each in holders)
            self._holders.setdefault(id(base), (base, {}))[1][key] = frozenset().union(*ranks)

    def note_attribute(self, holder: Any, path: TreePath, own: Sequence[tuple[frozenset[int], Any]]) -> None:
        """The ranks have other values of it. The tree has the first."""
        self._attributes.append((holder, path, own))

    def note_mixed(self, node: Any, path: TreePath, kind: Mixture) -> None:
        self._mixed.setdefault((id(node), kind), (node, path))

    def entries(self) -> Iterator[dict[str, Any]]:
        """Each has the node that it is about under "in"."""
        for container, holders in self._holders.values():
            keys = (key_of(self._graph, key) for key, _ in self._graph.entries(container))
            positions: dict[frozenset[int], list[int]] = {}
            for position, key in enumerate(keys):
                if key in holders:
                    positions.setdefault(holders[key], []).append(position)
            for ranks, items in positions.items():
                yield {"in": container, "ranks": as_runs(ranks), "items": items}
        for holder, path, own in self._attributes:
            values = [[as_runs(ranks), value] for ranks, value in own]
            yield {"in": holder, "path": show(path), "attribute": path[-1], "values": values}
        for (_, kind), (node, path) in self._mixed.items():
            yield {"in": node, "path": show(path), "mixed": kind.value}
