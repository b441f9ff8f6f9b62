"""Read one rank's optimizer: its groups, and for each parameter a name that it has on every rank."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordable.distributed.union.graph import Graph, is_dict, pairs_of, tag_of
from recordable.distributed.union.likeness import value_of
from recordable.engine.builder import nodes_in
from recordable.format.optimizers import PER_PARAMETER


@dataclass
class Layout:
    slots: list[list[Hashable]]
    """For each group, the names of its parameters."""
    tables: list[dict[str, Any]]
    """The nodes that have its `state` and its `param_groups`: the attributes, the `state_dict`, or both."""
    parameters: list[list[Any]] = field(default_factory=list)
    """The field `params` of its node."""
    placeless: dict[Hashable, Any] = field(default_factory=dict)
    """By their names, the nodes of the parameters that only it can unite with other ranks'."""


class Layouts:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def of_optimizer(self, node: Any, order: dict[int, int]) -> Layout:
        """`order` has the ids of the weights that a module names."""
        graph, sizes = self._graph, list(map(len, node["params"]))
        tables = [graph.follow(node.get(name)) for name in ("attributes", "state_dict")]
        tables = [
            each for each in tables if [len(self.list_in(g, "params")) for g in self.groups(each)] == sizes
        ]
        layout = Layout([], tables, node["params"])
        for number, parameters in enumerate(node["params"]):
            own_names = self._names(tables, number) or [(number, index) for index in range(len(parameters))]
            layout.slots.append(slots := [])
            for name, parameter in zip(own_names, map(graph.follow, parameters), strict=True):
                namesake = self._with_a_path(parameter, order)
                slots.append(name if namesake is None else id(graph.find(namesake)))
                if namesake is not parameter:
                    layout.placeless[slots[-1]] = parameter
        return layout

    def of_state_dict(self, node: Any) -> Layout | None:
        """For a dict that may be an optimizer's bare `state_dict`. Only names can say what its numbers mean."""
        groups = self.groups(node)
        names = [self._names([node], number) for number in range(len(groups))]
        is_named = all(len(self.list_in(group, "params")) == len(names[n]) for n, group in enumerate(groups))
        return Layout(names, [node]) if groups and is_named else None

    def settings(self, layout: Layout) -> list[Hashable]:
        groups = self.groups(layout.tables[0]) if layout.tables else [{}] * len(layout.slots)
        return [
            frozenset(
                (key, value_of(self._graph, each))
                for key, each in pairs_of(group)
                if key not in PER_PARAMETER
            )
            for group in groups
        ]

    def list_in(self, holder: Any, name: str) -> list[Any]:
        found = self._graph.follow(holder.get(name)) if isinstance(holder, dict) else None
        return found if isinstance(found, list) else []

    def groups(self, table: Any) -> list[Any]:
        groups = list(map(self._graph.follow, self.list_in(table, "param_groups")))
        return groups if all(is_dict(each) and "params" in each for each in groups) else []

    def _names(self, tables: Sequence[Any], number: int) -> list[Hashable]:
        """Return the names that a group has for its parameters, if it has unique ones."""
        for group in (self.groups(table)[number] for table in tables):
            for names in (self.list_in(group, name) for name in PER_PARAMETER):
                is_named = all(type(name) is str for name in names)
                if names and is_named and len(set(names)) == len(self.list_in(group, "params")):
                    return list(names)
        return []

    def _with_a_path(self, parameter: Any, order: dict[int, int]) -> Any:
        """Return the parameter if it has a path in the state, else the entry of a `state_dict` that it is in."""
        candidates = (parameter, *self._graph.aliases(parameter))
        return next(
            (n for n in candidates if id(n) not in self._placeless or id(self._graph.find(n)) in order), None
        )

    @functools.cached_property
    def _placeless(self) -> set[int]:
        """The ids of the nodes that are stored in an optimizer, or as a key."""
        nodes = self._graph.nodes
        keys = (key for node in nodes if tag_of(node) == "dict" for key, _ in pairs_of(node))
        held = (each for node in nodes if tag_of(node) == "torch.optimizer" for each in nodes_in(node))
        return {*map(id, keys), *map(id, held)}
