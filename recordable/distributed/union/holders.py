"""Note what only some ranks held, so that a restore can give each its own part back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from recordable.distributed.union.graph import Graph, pairs_of
from recordable.distributed.union.likeness import key_of
from recordable.format.holders import as_runs
from recordable.paths import TreePath, show


class Holders:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._holders: dict[int, tuple[Any, dict[Hashable, frozenset[int]]]] = {}
        self._attributes: list[tuple[Any, TreePath, Sequence[tuple[frozenset[int], Any]]]] = []
        self._classes: dict[int, tuple[Any, TreePath]] = {}

    def note_key(self, containers: Sequence[Any], key: Hashable, holders: Sequence[Any]) -> None:
        """Of the containers that are being united into the first, only `holders` have this key."""
        base = containers[0]
        earlier = self._holders.get(id(base), (base, {}))[1].get(key)
        possible = self._graph.possible_keys
        others = (each for each in containers if not any(each is holder for holder in holders))
        is_partial = len(holders) < len(containers) and any(
            key in possible.get(id(e), (key,)) for e in others
        )
        if is_partial or earlier is not None:
            ranks = (earlier if earlier and each is base else self._graph.ranks_of(each) for each in holders)
            self._holders.setdefault(id(base), (base, {}))[1][key] = frozenset().union(*ranks)

    def note_attribute(self, holder: Any, path: TreePath, own: Sequence[tuple[frozenset[int], Any]]) -> None:
        """The ranks have other values of it. The tree has the first."""
        self._attributes.append((holder, path, own))

    def note_classes(self, module: Any, path: TreePath) -> None:
        self._classes[id(module)] = module, path

    def entries(self) -> Iterator[dict[str, Any]]:
        """Each has the node that it is about under "in"."""
        for container, holders in self._holders.values():
            is_list = isinstance(container, list)
            keys = (
                range(len(container)) if is_list else (key_of(self._graph, k) for k, _ in pairs_of(container))
            )
            positions: dict[frozenset[int], list[int]] = {}
            for position, key in enumerate(keys):
                if key in holders:
                    positions.setdefault(holders[key], []).append(position)
            for ranks, items in positions.items():
                yield {"in": container, "ranks": as_runs(ranks), "items": items}
        for holder, path, own in self._attributes:
            values = [[as_runs(ranks), value] for ranks, value in own]
            yield {"in": holder, "path": show(path), "attribute": path[-1], "values": values}
        for module, path in self._classes.values():
            yield {"in": module, "path": show(path)}
