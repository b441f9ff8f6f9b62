"""Walk the stored tree beside this rank's target, as far as a save would have united it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from recordable.codecs.python.state import attributes_of
from recordable.codecs.python.stateful import can_load_state
from recordable.distributed import per_rank
from recordable.distributed.own_part.claims import Claims, Entry, Lack, Place, Standing
from recordable.distributed.own_part.optimizers import OptimizerParts
from recordable.distributed.own_part.saved import SavedParts
from recordable.distributed.own_part.set_aside import SetAside
from recordable.distributed.own_part.weights import LiveWeights
from recordable.engine.codec import ABSENT
from recordable.engine.live import entries_of, is_module
from recordable.engine.match import TreeMatcher
from recordable.engine.registry import codec_for
from recordable.format.nodes import (
    PLAIN,
    bare_container,
    container_base,
    entries,
    has_field,
    has_kind,
    has_tag,
    is_plain,
    is_tensor,
)
from recordable.format.records import Node, Tagged, follow
from recordable.format.scan import scan
from recordable.format.tags import MODULE_MEMBERS, Kind
from recordable.paths import TreePath


class _Site(NamedTuple):
    path: TreePath = ()
    place: Place = ()
    is_held: bool = False
    """Whether it is in a module, or beside a `state_dict`. A restore adds nothing there, and need not fit."""

    def at(self, key: Hashable) -> _Site:
        return _Site((*self.path, key), (*self.place, key), self.is_held)

    def in_field(self, name: str) -> _Site:
        return self._replace(place=(*self.place, (name,)))


class _Item(NamedTuple):
    """One entry of a stored container."""

    container: Node
    position: int
    key: Node
    node: Node


class OwnPart:
    """Call `walk`, settle the `claims` with the other ranks, and then `cut`."""

    def __init__(self, saved: SavedParts, matcher: TreeMatcher, rank: int, size: int) -> None:
        self._saved, self._matcher, self._size = saved, matcher, size
        self.claims, self._weights = Claims(saved.size), LiveWeights()
        self._aside = SetAside(matcher, rank if size == saved.size else None)
        self._optimizers = OptimizerParts(self.claims, saved, self._aside, matcher)
        self._changes: dict[int, tuple[Node, dict[int, Node]]] = {}
        """For each container, what becomes of the entries at some positions: a gap, or `ABSENT`."""
        self._visited: dict[int, Any] = {}
        self._waiting = deque[tuple[Any, Node, _Site]]()
        self._keyed_by_objects: list[tuple[Mapping[Any, Any], Node, _Site]] = []

    def walk(self, target: object, root: Node, start: str) -> None:
        """`start` names the root, since the ranks may restore different parts."""
        self._waiting.append((target, root, _Site(place=(start,))))
        while self._waiting or self._keyed_by_objects:
            if self._waiting:
                self._visit(*self._waiting.popleft())
            else:
                self._entries(*self._keyed_by_objects.pop())
        self._optimizers.claim(self._weights)

    def cut(self, standing: Standing) -> None:
        """Take out of the tree what is other ranks'."""
        self._aside.choose_attributes(standing)
        self.claims.give_up(standing)
        self._optimizers.cut(standing)
        for container, changes in self._changes.values():
            _change(container, changes)

    def _visit(self, live: Any, node: Node, site: _Site) -> None:
        if type(live) in PLAIN or is_plain(node) or id(node := follow(node)) in self._visited:
            return
        self._visited[id(node)] = live = codec_for(type(live)).unwrap(live)
        if is_tensor(node):
            self._weights.note(live, node)
        elif per_rank.is_per_rank(live):
            if self._matcher.scope.selection.may_include(site.path) and not per_rank.follow_keys(live, node):
                self._matcher.different(site.path)
        elif is_module(live):
            self._module(live, node, site._replace(is_held=True))
        elif can_load_state(live) and not has_kind(node, Kind.GAP):
            self._stateful(live, node, site)
        else:
            self._data(live, node, site)

    def _module(self, live: Any, node: Node, site: _Site) -> None:
        codec = codec_for(type(live))
        if container_base(listed := _state_dict_in(node)) == "dict":
            self._weights.note_names(weights := codec.live_part(live, "state_dict"))
            self._aside.note_state_dict(listed)
            self._entries(weights, bare_container(listed), site.in_field("state_dict"), is_structure=True)
        if has_kind(node, Kind.MODULE):
            for field in (each for each in MODULE_MEMBERS if each in node):
                self._entries(codec.live_part(live, field), node[field], site, is_structure=True)
            self._entries(vars(live), self._attributes_in(live, node, site), site.in_field("attributes"))

    def _stateful(self, live: Any, node: Node, site: _Site) -> None:
        state = _state_dict_in(node)
        is_optimizer = self._optimizers.add(live, node, site.path, site.place, is_held=site.is_held)
        is_cut_by_groups = self._optimizers.rates.note(node) or (is_optimizer and _has_groups(state))
        if not site.is_held:
            self._aside.note_state_dict(state)
        if not is_cut_by_groups and self._matcher.scope.selection.may_include(site.path):
            self._data(live.state_dict(), state, site.in_field("state_dict"))
        own, beside = attributes_of(live), site._replace(is_held=True)
        table = self._attributes_in(live, node, site) if has_field(node, "state_dict") else None
        for name, child in entries(table):
            if name in own and not (is_optimizer and name in ("state", "param_groups")):
                self._waiting.append((own[name], child, beside.at(name)))
                if isinstance(own[name], list) and len(own[name]) != len(entries(child)):
                    self._aside.note_parts(own, table, name)

    def _attributes_in(self, live: Any, node: Any, site: _Site) -> Any:
        table = node.get("attributes")
        if differing := self._saved.differing_among(table):
            self._aside.note_attributes(attributes_of(live), table, differing, site.path)
        return table

    def _data(self, live: Any, node: Node, site: _Site) -> None:
        if self._optimizers.add(live, node, site.path, site.place, is_held=site.is_held):
            self._aside.note_state_dict(node)
            return
        if type(node) is dict and self._optimizers.rates.note(node):
            return
        base = container_base(node)
        if base in ("list", "tuple") and isinstance(live, list | tuple):
            self._sequence(live, node, site)
        elif base == "dict" and isinstance(live, Mapping):
            arguments = entries_of(live) or {}, bare_container(node), site
            if all(is_plain(key) for key, _ in entries(node)):
                self._entries(*arguments)
            else:
                self._keyed_by_objects.append(arguments)
        if has_tag(node, "object", "collection"):
            self._entries(
                attributes_of(live), self._attributes_in(live, node, site), site.in_field("attributes")
            )

    def _sequence(self, live: Any, node: Node, site: _Site) -> None:
        for position, (_, child) in enumerate(entries(node)):
            if not is_plain(child) or self._saved.holders(node, position):
                value = live[position] if position < len(live) else ABSENT
                self._entry(value, _Item(node, position, position, child), site.at(position))

    def _entries(
        self, current: Mapping[Any, Any], node: Node, site: _Site, *, is_structure: bool = False
    ) -> None:
        for position, (key, child) in enumerate(entries(node)):
            item = _Item(node, position, key, child)
            if is_plain(key):
                self._entry(current.get(key, ABSENT), item, site.at(key), is_structure=is_structure)
                continue
            inner = site.at(position)._replace(place=(*site.place, ("key", position)))
            if not is_tensor(key := follow(key)):
                if not ((needs := scan([key])).names or needs.arrays or needs.gaps):
                    self._entry(current.get(self._matcher.load(key)[0], ABSENT), item, inner)
            elif (parameter := self._weights.counterpart(key)) is None:
                self._entry(ABSENT, item, inner, is_structure=True)
            else:  # It goes with its parameter, even if the target has made no entry for that yet.
                self._entry(current.get(parameter, True), item, inner)

    def _entry(self, live: Any, item: _Item, site: _Site, *, is_structure: bool = False) -> None:
        holders = self._saved.holders(item.container, item.key)
        is_there = live is not ABSENT and not self._is_placeholder(live, item.node)
        if holders or not is_there:
            is_structure = is_structure or self._matcher.holds_state(item.node)
        if is_there:
            self.claims.held[site.place] = Entry(holders, is_structure)
            self._waiting.append((live, item.node, site))
            return
        is_top = live is ABSENT and len(site.place) == 2  # A restore never adds an entry there.
        entry, is_shared = Entry(holders, is_structure or is_top), self._size > 1
        report = functools.partial(self._report, site.path) if is_shared and not site.is_held else None
        self.claims.lacking[site.place] = Lack(entry, functools.partial(self._drop, live, item), report)

    def _is_placeholder(self, live: Any, node: Node) -> bool:
        """`None`, or a layer with no weights such as `Identity`, where another stage has a real one."""
        if live is None:
            return not (is_plain(node) or has_kind(node, Kind.VALUE))
        if not (is_module(live) and has_field(node := follow(node), "class")):
            return False
        live = codec_for(type(live)).unwrap(live)
        is_other = not self._matcher.means(node["class"], codec_for(type(live)).stored_class(live))
        return is_other and not (list(live.parameters()) or list(live.buffers()))

    def _drop(self, live: Any, item: _Item) -> None:
        _, changes = self._changes.setdefault(id(item.container), (item.container, {}))
        changes[item.position] = ABSENT if live is ABSENT else self._aside.gap(live)

    def _report(self, path: TreePath) -> None:
        if self._matcher.scope.selection.may_include(path):
            self._matcher.unexpected(path)


def _state_dict_in(node: Node) -> Node:
    """The node itself, if just the `state_dict` was saved."""
    return follow(node["state_dict"]) if has_field(node, "state_dict") else node


def _has_groups(state: Node) -> bool:
    return isinstance(state, dict) and "param_groups" in state


def _change(container: Any, changes: Mapping[int, Node]) -> None:
    pairs = [(key, changes.get(position, child)) for position, (key, child) in enumerate(entries(container))]
    if container_base(container) != "dict":  # Only the end of a sequence can go.
        items = container if isinstance(container, list) else container["items"]
        while pairs and pairs[-1][1] is ABSENT:
            pairs.pop()
        items[:] = [old if new is ABSENT else new for old, (_, new) in zip(items, pairs, strict=False)]
    elif isinstance(container, Tagged):
        container.fields["pairs"] = [list(pair) for pair in pairs if pair[1] is not ABSENT]
    else:
        container.clear()
        container.update(pair for pair in pairs if pair[1] is not ABSENT)
