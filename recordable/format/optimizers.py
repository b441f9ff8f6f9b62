"""The nodes of an optimizer in torch's form, from which a rank takes its own parameters and state."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recordable.format.records import Node, entries, follow, has_field, has_tag, is_plain

PER_PARAMETER = ("param_names", "params")
"""The lists in a group of an optimizer."""

PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""The lists in a scheduler."""


class StoredSlot(NamedTuple):
    group: int
    position: int
    key: Any
    """What the `state_dict` has its state under."""
    name: str | None
    parameter: Node
    """None in a bare `state_dict`."""


@dataclass
class StoredOptimizer:
    """It changes the tables that are the optimizer's own. Their lists and groups may be a wrapper's too."""

    node: Node
    tables: list[dict[str, Any]]
    """The dicts that have its `state` and its `param_groups`: the attributes, the `state_dict`, or both."""
    slots: list[StoredSlot]
    sizes: list[int]

    @classmethod
    def of(cls, node: Node) -> StoredOptimizer | None:
        """For an optimizer's node, or its bare `state_dict`. None for any other."""
        candidates: list[Any]
        if has_field(node, "params") and has_field(node, "state_dict"):
            parameters = [list(map(follow, group)) for group in node["params"]]
            candidates = [node.get("attributes"), follow(node["state_dict"])]
        else:
            parameters, candidates = [[None] * len(_items(g["params"])) for g in _groups(node)], [node]
        sizes = list(map(len, parameters))
        tables = [each for each in candidates if [len(_items(g["params"])) for g in _groups(each)] == sizes]
        slots = []
        for number, nodes in enumerate(parameters):
            group = _groups(tables[-1])[number] if tables else {}
            keys, names = (dict(entries(group.get(field))) for field in ("params", "param_names"))
            for position, parameter in enumerate(nodes):
                key = key if is_plain(key := keys.get(position)) else None
                name = names.get(position, key)
                slots.append(
                    StoredSlot(number, position, key, name if type(name) is str else None, parameter)
                )
        return cls(node, tables, slots, sizes) if sizes else None

    def state_of(self, slot: StoredSlot) -> tuple[Node, Any]:
        """Return the dict of all parameters' state, and the slot's key in that."""
        return follow(self.tables[-1].get("state")) if self.tables else None, slot.key

    def regroup(self, groups: Sequence[tuple[int, Sequence[StoredSlot]]]) -> None:
        """Give it these groups. Each has the settings of the stored one of that number, and some of its slots."""

        def pick(items: Node, slots: Sequence[StoredSlot]) -> list[Node]:
            listed = _items(items)
            return [listed[slot.position] for slot in slots]

        for table in self.tables:
            old, table["param_groups"] = _groups(table), []
            for number, slots in groups:
                fields = (
                    field
                    for field in PER_PARAMETER
                    if len(_items(old[number].get(field))) == self.sizes[number]
                )
                lists = {
                    field: pick(old[number].get(field), slots) for field in fields if field in old[number]
                }
                table["param_groups"].append(old[number] | lists)
        if has_field(self.node, "params"):
            self.node.fields["params"] = [
                pick(self.node["params"][number], slots) for number, slots in groups
            ]

    def drop_state(self, slots: Sequence[StoredSlot]) -> None:
        keys, parameters = {slot.key for slot in slots} - {None}, {id(slot.parameter) for slot in slots}
        for table in self.tables if slots else ():
            if "state" in table:
                table["state"] = _without(follow(table["state"]), keys, parameters)


def _without(state: Node, keys: Container[Any], parameters: Container[int]) -> Node:
    if has_field(state, "items"):
        return state.with_fields(items=_without(state["items"], keys, parameters))
    if isinstance(state, dict):
        return {key: each for key, each in state.items() if key not in keys}
    if not has_tag(state, "dict"):
        return state
    pairs = state["pairs"]
    kept = [
        pair
        for pair in pairs
        if not (pair[0] in keys if is_plain(pair[0]) else id(follow(pair[0])) in parameters)
    ]
    return state.with_fields(pairs=kept)


def _items(node: Node) -> list[Node]:
    return [each for _, each in entries(node)]


def _groups(table: Any) -> list[dict[str, Node]]:
    groups = [follow(each) for each in _items(table.get("param_groups"))] if type(table) is dict else []
    usual = [each for each in groups if isinstance(each, dict) and "params" in each]
    return usual if len(usual) == len(groups) else []
