"""Line up optimizers whose ranks have other parameters, so that they can be united by position.

Each rank's lists are stretched to the union's length, with a `HOLE` for each group or parameter that it lacks.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from recordable.distributed.union.graph import HOLE, Graph, is_dict, pairs_of, set_pairs
from recordable.distributed.union.layouts import Layout, Layouts
from recordable.distributed.union.likeness import key_of
from recordable.distributed.union.order import interleave
from recordable.engine.builder import nodes_in
from recordable.format.optimizers import BASE_RATES, PER_GROUP, PER_PARAMETER

Sources: TypeAlias = list[int | None]
"""For each group of the union, which of a rank's groups it is."""


class Aligner:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._layouts = graph, Layouts(graph)
        self._stretched: dict[int, list[Any]] = {}
        self._sources: dict[int, Sources] = {}
        """By the id of an optimizer, or of a scheduler's list."""
        self._own_keys: dict[int, set[Hashable]] = {}
        """By the id of an optimizer's state: the keys of the parameters whose state is up to its rank."""

    def is_aligned(self, node: Any) -> bool:
        """Whether it is a part of an optimizer that must be united as it is now."""
        return id(node) in self._stretched or id(node) in self._own_keys

    def could_have(self, container: Any, key: Hashable) -> bool:
        """False for state that a rank lacks just because the parameter is another's."""
        return id(container) not in self._own_keys or key in self._own_keys[id(container)]

    def optimizers(self, nodes: Sequence[Any]) -> tuple[list[list[Any]], bool]:
        """Return the ranks' nodes of each parameter that has no path, and whether their parameters differ."""
        graph, order = self._graph, self._graph.order_of_weights()
        layouts = [self._layouts.of_optimizer(node, order) for node in nodes]
        placeless: dict[Hashable, list[Any]] = {}
        for node, layout in zip(nodes, layouts, strict=True):
            for name, parameter in layout.placeless.items():
                placeless.setdefault(name, []).append(parameter)
            if id(node) in graph.shared_out:
                self._own_keys |= {id(graph.follow(table.get("state"))): set() for table in layout.tables}
        if are_other := _are_other(layouts):
            self._sources.update(zip(map(id, nodes), self._align(layouts, order), strict=True))
        return list(placeless.values()), are_other

    def state_dicts(self, nodes: Sequence[Any]) -> None:
        """For dicts that may be an optimizer's bare `state_dict`."""
        is_new = not any(self.is_aligned(self._layouts.list_in(node, "param_groups")) for node in nodes)
        layouts = [each for each in map(self._layouts.of_state_dict, nodes if is_new else ()) if each]
        if len(layouts) == len(nodes) and _are_other(layouts):
            self._align(layouts, {})

    def schedulers(self, nodes: Sequence[Any]) -> None:
        """Their rates follow their optimizers' groups. A bare `state_dict` shares a list with its scheduler."""
        leaders = [
            self._graph.follow(
                node[BASE_RATES] if is_dict(node) else node.get("attributes", {}).get("optimizer")
            )
            for node in nodes
        ]
        if not all(id(each) in self._sources for each in leaders):
            return
        for node, leader in zip(nodes, leaders, strict=True):
            sources = self._sources[id(leader)]
            for holder, name in itertools.product(list(filter(is_dict, nodes_in(node))), PER_GROUP):
                if len(rates := self._layouts.list_in(holder, name)) == len(sources) - sources.count(None):
                    self._sources[id(rates)] = sources
                    self._stretch(rates, sources)

    def _align(self, layouts: Sequence[Layout], order: dict[int, int]) -> list[Sources]:
        """A group goes with its parameters if another rank has those, else with one of the same settings."""
        settings: list[Hashable] = []
        members: list[list[list[Hashable]]] = []
        homes: dict[Hashable, int] = {}
        placed: list[dict[int, int]] = []
        for layout in layouts:
            placed.append(taken := {})
            for number, its_settings in enumerate(self._layouts.settings(layout)):
                slots, alike = (
                    layout.slots[number],
                    [g for g, each in enumerate(settings) if each == its_settings],
                )
                choices = [*(homes[slot] for slot in slots if slot in homes), *{number} & set(alike), *alike]
                group = next((each for each in choices if each not in taken), len(settings))
                if group == len(settings):
                    settings.append(its_settings)
                    members.append([])
                taken[group] = number
                members[group].append([slot for slot in slots if homes.setdefault(slot, group) == group])
        union = [_in_order(each, order) for each in members]
        sources = [[taken.get(group) for group in range(len(union))] for taken in placed]
        for layout, its_sources in zip(layouts, sources, strict=True):
            self._stretch_optimizer(layout, union, its_sources)
        return sources

    def _stretch_optimizer(self, layout: Layout, union: list[list[Hashable]], sources: Sources) -> None:
        list_in, numbers = self._layouts.list_in, {slot: n for n, slot in enumerate(itertools.chain(*union))}
        tables = [each for each in layout.tables if not self.is_aligned(list_in(each, "param_groups"))]
        for table in tables:
            self._renumber(table, layout.slots, numbers)
            for group in (each for each in self._layouts.groups(table) if "param_names" in each):
                # A copy, since a bare `state_dict` may share it, in another order.
                names = list(list_in(group, "param_names"))
                group["param_names"] = self._graph.adopt(names, self._graph.piece_of(group))
        for slots, number in zip(union, sources, strict=True):
            if number is not None:
                positions = {slot: position for position, slot in enumerate(layout.slots[number])}
                groups = [self._layouts.groups(table)[number] for table in tables]
                lists = [list_in(group, name) for group in groups for name in PER_PARAMETER if name in group]
                for items in (*lists, *layout.parameters[number : number + 1]):
                    if len(items) == len(layout.slots[number]):
                        self._stretch(items, [positions.get(slot) for slot in slots])
        for groups in filter(
            None, (*(list_in(table, "param_groups") for table in tables), layout.parameters)
        ):
            self._stretch(groups, sources)

    def _renumber(self, table: Any, slots: list[list[Hashable]], numbers: dict[Hashable, int]) -> None:
        """A `state_dict` counts the parameters through all groups."""
        new, own = dict[int, int](), set[Hashable]()
        for group, its_slots in zip(self._layouts.groups(table), slots, strict=True):
            keys = self._layouts.list_in(group, "params")
            if all(type(key) is int for key in keys):
                new.update(zip(keys, (numbers[slot] for slot in its_slots), strict=True))
                keys[:] = [new[key] for key in keys]
            own.update(key_of(self._graph, key) for key in keys)
        if is_dict(state := self._graph.follow(table.get("state"))) and new:
            pairs = [(new.get(key, key) if type(key) is int else key, each) for key, each in pairs_of(state)]
            set_pairs(state, pairs, is_tagged=True)
        if isinstance(state, dict):
            self._own_keys.setdefault(id(state), own)

    def _stretch(self, items: list[Any], sources: Sources) -> None:
        """Once only, since a `state_dict` shares some lists with its object."""
        if id(items) not in self._stretched:
            self._stretched[id(items)] = items
            items[:] = [HOLE if source is None else items[source] for source in sources]


def _are_other(layouts: Sequence[Layout]) -> bool:
    return any(layout.slots != layouts[0].slots for layout in layouts)


def _in_order(sequences: list[list[Hashable]], order: dict[Any, int]) -> list[Hashable]:
    """That of the whole model, if each rank has its parameters so."""
    slots = interleave(sequences)
    is_known = all(slot in order for slot in slots)
    if is_known and all(each == sorted(each, key=order.__getitem__) for each in sequences):
        slots.sort(key=order.__getitem__)
    return slots
