"""The nodes of an optimizer in torch's form, from which a rank takes its own parameters and state."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from recordable.format.nodes import entries, has_field, has_tag, is_plain, items_of
from recordable.format.records import Node, Tagged, follow

PER_PARAMETER = ("param_names", "params")
"""The lists in a group of an optimizer."""

BASE_RATES = "base_lrs"
PER_GROUP = (BASE_RATES, "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""The lists in a scheduler."""


@dataclass(frozen=True, eq=False)
class StoredSlot:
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
    is_in_torchs_form: bool

    @classmethod
    def of(cls, node: Node) -> StoredOptimizer | None:
        """For an optimizer's node, or its bare `state_dict`. None for any other."""
        candidates: list[Any]
        if has_field(node, "params") and has_field(node, "state_dict"):
            parameters = [list(map(follow, group)) for group in node["params"]]
            candidates = [node.get("attributes"), follow(node["state_dict"])]
        else:
            parameters, candidates = [[None] * len(items_of(g["params"])) for g in _groups(node)], [node]
        if not (sizes := list(map(len, parameters))):
            return None
        tables = [each for each in candidates if [len(items_of(g["params"])) for g in _groups(each)] == sizes]
        slots = []
        for number, nodes in enumerate(parameters):
            group = _groups(tables[-1])[number] if tables else {}
            keys, names = (dict(entries(group.get(field))) for field in ("params", "param_names"))
            for position, parameter in enumerate(nodes):
                key = key if is_plain(key := keys.get(position)) else None
                name = name if type(name := names.get(position, key)) is str else None
                slots.append(StoredSlot(number, position, key, name, parameter))
        return cls(node, tables, slots, sizes, any(each is candidates[-1] for each in tables))

    @property
    def state(self) -> Node:
        """The dict that has each slot's state under its key."""
        return follow(self.tables[-1].get("state")) if self.tables else None

    def have_same_settings(self, first: int, second: int) -> bool:
        if first == second or not self.tables:
            return True
        groups = _groups(self.tables[-1])
        ours, theirs = (
            {k: v for k, v in groups[n].items() if k not in PER_PARAMETER} for n in (first, second)
        )
        return _are_same(ours, theirs)

    def regroup(self, groups: Sequence[tuple[int, Sequence[StoredSlot]]]) -> None:
        """Give it these groups, each with the settings of the stored one of that number, and these slots."""
        for table in self.tables:
            old = _groups(table)
            lists = {field: [items_of(group.get(field)) for group in old] for field in PER_PARAMETER}
            lists = {field: each for field, each in lists.items() if list(map(len, each)) == self.sizes}
            table["param_groups"] = [
                old[number] | {field: _picked(each, slots) for field, each in lists.items()}
                for number, slots in groups
            ]
        if has_field(self.node, "params"):
            self.node.fields["params"] = [_picked(self.node["params"], slots) for _, slots in groups]

    def drop_state(self, slots: Sequence[StoredSlot]) -> None:
        keys, parameters = {slot.key for slot in slots} - {None}, {id(slot.parameter) for slot in slots}
        for table in self.tables if slots else ():
            if "state" in table:
                table["state"] = _without(follow(table["state"]), keys, parameters)


def _picked(groups: Sequence[Sequence[Node]], slots: Sequence[StoredSlot]) -> list[Node]:
    return [groups[slot.group][slot.position] for slot in slots]


def _are_same(first: Any, second: Any) -> bool:
    """For small values. Two tensors never are."""
    first, second = follow(first), follow(second)
    if first is second:
        return True
    if isinstance(first, Tagged) and isinstance(second, Tagged):
        return first.tag == second.tag and _are_same(first.fields, second.fields)
    if type(first) in (dict, list) and type(first) is type(second):
        ours, theirs = dict(entries(first)), dict(entries(second))
        return ours.keys() == theirs.keys() and all(_are_same(ours[key], theirs[key]) for key in ours)
    return bool(first == second)


def _without(state: Node, keys: Container[Any], parameters: Container[int]) -> Node:
    if has_field(state, "items"):
        return state.with_fields(items=_without(state["items"], keys, parameters))
    if isinstance(state, dict):
        return {key: each for key, each in state.items() if key not in keys}
    if not has_tag(state, "dict"):
        return state

    def is_dropped(key: Node) -> bool:
        return key in keys if is_plain(key) else id(follow(key)) in parameters

    return state.with_fields(pairs=[pair for pair in state["pairs"] if not is_dropped(pair[0])])


def _groups(table: Any) -> list[dict[str, Node]]:
    groups = [follow(each) for each in items_of(table.get("param_groups"))] if type(table) is dict else []
    usual = [each for each in groups if isinstance(each, dict) and "params" in each]
    return usual if len(usual) == len(groups) else []
