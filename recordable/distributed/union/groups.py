"""Line up optimizers whose ranks have other parameters, so that they can be united by position.

Each rank's lists are stretched to the union's length, with a `HOLE` for each group or parameter that it lacks.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recordable.distributed.union.graph import HOLE, Graph, is_dict, pairs_of, set_pairs, tag_of
from recordable.distributed.union.likeness import key_of, value_of
from recordable.distributed.union.order import interleave
from recordable.engine.builder import nodes_in
from recordable.format.optimizers import PER_GROUP, PER_PARAMETER


@dataclass
class _Layout:
    """One rank's optimizer."""

    slots: list[list[Hashable]]
    """For each group, what names each of its parameters on all ranks."""
    tables: list[dict[str, Any]]
    """The nodes that have its `state` and its `param_groups`: the attributes, the `state_dict`, or both."""
    lists: list[list[Any]] | None = None
    """The field `params` of its node."""


class Aligner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[int, list[int | None]] = {}
        """By the id of an optimizer's node: which of its groups each of the union's is."""

    @functools.cached_property
    def _placeless(self) -> set[int]:
        """The ids of the nodes that have no path to be known by: they are stored in an optimizer, or as a key."""
        nodes = self._graph.nodes
        keys = (key for node in nodes if tag_of(node) == "dict" for key, _ in pairs_of(node))
        held = (each for node in nodes if tag_of(node) == "torch.optimizer" for each in nodes_in(node))
        return {*map(id, keys), *map(id, held)}

    def optimizers(self, nodes: Sequence[Any]) -> tuple[list[list[Any]], bool]:
        """Return the ranks' nodes for each parameter that no model names, and whether the ranks have other ones."""
        graph, order = self._graph, self._graph.order_of_weights()
        unnamed: dict[Hashable, list[Any]] = {}
        layouts = []
        for node in nodes:
            tables = self._tables(node["params"], node.get("attributes"), node["state_dict"])
            slots: list[list[Hashable]] = []
            for number, parameters in enumerate(node["params"]):
                names = self._names(tables, number) or [(number, index) for index in range(len(parameters))]
                slots.append([])
                for name, each in zip(names, map(graph.follow, parameters), strict=True):
                    if id(each) in self._placeless and id(graph.find(each)) not in order:
                        unnamed.setdefault(name, []).append(each)
                    else:
                        name = id(graph.find(each))
                    slots[-1].append(name)
            layouts.append(_Layout(slots, tables, node["params"]))
            if (
                id(node) in graph.shared_out
            ):  # Which rank keeps a parameter's state follows from their number.
                graph.possible_keys.update((id(graph.follow(table.get("state"))), ()) for table in tables)
        if are_other := _are_other(layouts):
            self._sources.update(zip(map(id, nodes), self._align(layouts, order), strict=True))
        return list(unnamed.values()), are_other

    def state_dicts(self, nodes: Sequence[Any]) -> None:
        """For dicts that may be an optimizer's bare `state_dict`. Only names can say what its numbers mean."""
        layouts = []
        for node in nodes:
            groups = self._groups(node)
            names = [self._names([node], number) for number in range(len(groups))]
            if not (
                groups
                and all(each or not self._list(g, "params") for each, g in zip(names, groups, strict=True))
            ):
                return
            layouts.append(_Layout(names, [node]))
        if _are_other(layouts) and not any(
            id(self._list(node, "param_groups")) in self._graph.aligned for node in nodes
        ):
            self._align(layouts, {})

    def schedulers(self, nodes: Sequence[Any]) -> None:
        """Their lists of rates follow their optimizers' groups."""
        optimizers = [self._graph.follow(node.get("attributes", {}).get("optimizer")) for node in nodes]
        if not all(id(each) in self._sources for each in optimizers):
            return
        for node, optimizer in zip(nodes, optimizers, strict=True):
            sources = self._sources[id(optimizer)]
            holders = [each for each in nodes_in(node) if is_dict(each)]
            for rates in (self._list(holder, name) for holder in holders for name in PER_GROUP):
                if len(rates) == len(sources) - sources.count(None):
                    self._stretch(rates, [HOLE if index is None else rates[index] for index in sources])

    # Reading.

    def _list(self, holder: Any, name: str) -> list[Any]:
        found = self._graph.follow(holder.get(name)) if isinstance(holder, dict) else None
        return found if isinstance(found, list) else []

    def _groups(self, table: Any) -> list[Any]:
        groups = list(map(self._graph.follow, self._list(table, "param_groups")))
        return groups if all(is_dict(each) and "params" in each for each in groups) else []

    def _tables(self, parameters: list[list[Any]], *nodes: Any) -> list[Any]:
        tables = map(self._graph.follow, nodes)
        sizes = list(map(len, parameters))
        return [
            each for each in tables if [len(self._list(g, "params")) for g in self._groups(each)] == sizes
        ]

    def _names(self, tables: Sequence[Any], number: int) -> list[Hashable]:
        """Return the names of a group's parameters, if it has unique ones."""
        for group in (self._groups(table)[number] for table in tables):
            for names in (self._list(group, field) for field in PER_PARAMETER):
                is_named = all(type(name) is str for name in names)
                if names and is_named and len(set(names)) == len(self._list(group, "params")):
                    return list(names)
        return []

    def _settings(self, layout: _Layout) -> Iterator[Hashable]:
        for group in self._groups(layout.tables[0]) if layout.tables else [{}] * len(layout.slots):
            yield frozenset(
                (k, value_of(self._graph, v)) for k, v in pairs_of(group) if k not in PER_PARAMETER
            )

    # Aligning.

    def _align(self, layouts: Sequence[_Layout], order: dict[int, int]) -> list[list[int | None]]:
        """Return, for each rank, which of its groups each of the union's is."""
        settings: list[Hashable] = []
        members: list[list[list[Hashable]]] = []
        home: dict[Hashable, int] = {}
        placed: list[dict[int, int]] = []
        for layout in layouts:
            placed.append(taken := {})
            for number, (slots, own) in enumerate(zip(layout.slots, self._settings(layout), strict=True)):
                # With its parameters if another rank has those, else with a group of the same settings.
                alike = sorted(
                    (g for g, each in enumerate(settings) if each == own), key=lambda g: g != number
                )
                choices = [*(home[slot] for slot in slots if slot in home), *alike]
                if (group := next((g for g in choices if g not in taken), len(settings))) == len(settings):
                    settings.append(own)
                    members.append([])
                taken[group] = number
                members[group].append([slot for slot in slots if home.setdefault(slot, group) == group])
        union = [_in_order(each, order) for each in members]
        sources = [[taken.get(group) for group in range(len(union))] for taken in placed]
        for layout, its_sources in zip(layouts, sources, strict=True):
            self._stretch_optimizer(layout, union, its_sources)
        return sources

    def _stretch_optimizer(
        self, layout: _Layout, union: list[list[Hashable]], sources: list[int | None]
    ) -> None:
        graph, numbers = (
            self._graph,
            {slot: number for number, slot in enumerate(s for each in union for s in each)},
        )

        def stretch_group(items: list[Any], group: int, number: int) -> None:
            if len(items) == len(layout.slots[number]):
                own = dict(zip(layout.slots[number], items, strict=True))
                self._stretch(items, [own.get(slot, HOLE) for slot in union[group]])

        held = [(group, number) for group, number in enumerate(sources) if number is not None]
        for table in layout.tables:
            if id(listed := self._list(table, "param_groups")) in graph.aligned:
                continue
            self._renumber(table, layout.slots, numbers)
            groups = self._groups(table)
            for group, number in held:
                for field in PER_PARAMETER:
                    stretch_group(self._list(groups[number], field), group, number)
            self._stretch(listed, [HOLE if number is None else listed[number] for number in sources])
        if lists := layout.lists:
            for group, number in held:
                stretch_group(lists[number], group, number)
            self._stretch(lists, [HOLE if number is None else lists[number] for number in sources])

    def _renumber(self, table: Any, slots: list[list[Hashable]], numbers: dict[Hashable, int]) -> None:
        """A `state_dict` counts the parameters through all groups."""
        new, own = dict[int, int](), set[Hashable]()
        for group, its_slots in zip(self._groups(table), slots, strict=True):
            keys = self._list(group, "params")
            if all(type(key) is int for key in keys):
                new.update(zip(keys, (numbers[slot] for slot in its_slots), strict=True))
                keys[:] = [new[key] for key in keys]
            own.update(key_of(self._graph, key) for key in keys)
        state = self._graph.follow(table.get("state"))
        self._graph.aligned[id(state)] = state
        self._graph.possible_keys.setdefault(id(state), own)
        if new and is_dict(state):
            pairs = [(new.get(key, key) if type(key) is int else key, each) for key, each in pairs_of(state)]
            set_pairs(state, pairs, is_tagged=True)

    def _stretch(self, items: list[Any], stretched: list[Any]) -> None:
        """Once only, since a `state_dict` shares some lists with its object."""
        if id(items) not in self._graph.aligned:
            self._graph.aligned[id(items)] = items
            items[:] = stretched


def _are_other(layouts: Sequence[_Layout]) -> bool:
    return any(layout.slots != layouts[0].slots for layout in layouts)


def _in_order(sequences: list[list[Hashable]], order: dict[Any, int]) -> list[Hashable]:
    """That of the whole model, if each rank has its parameters so."""
    slots = interleave(sequences)
    if all(slot in order for slot in slots) and all(
        each == sorted(each, key=order.__getitem__) for each in sequences
    ):
        slots.sort(key=order.__getitem__)
    return slots
