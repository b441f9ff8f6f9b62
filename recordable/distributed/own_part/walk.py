"""Walk the stored tree beside this rank's target, as far as a save would have united it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from recordable.codecs.python.state import attributes_of
from recordable.codecs.python.stateful import can_load_state
from recordable.distributed.own_part.claims import Claim, Claims, Lack, Place
from recordable.distributed.own_part.optimizers import OptimizerParts
from recordable.distributed.own_part.saved import SavedParts
from recordable.distributed.per_rank import is_per_rank
from recordable.engine.codec import ABSENT
from recordable.engine.live import PLAIN, entries_of, is_module
from recordable.engine.match import TreeMatcher
from recordable.engine.registry import codec_for
from recordable.format.records import (
    Node,
    Record,
    Tagged,
    container_base,
    entries,
    follow,
    gap_in,
    has_field,
    has_kind,
    has_tag,
    is_plain,
    is_tensor,
)
from recordable.format.scan import scan
from recordable.format.tags import Kind
from recordable.paths import TreePath

_MEMBERS = ("parameters", "buffers", "modules")


class _Site(NamedTuple):
    path: TreePath = ()
    place: Place = ()
    is_data: bool = True
    """Whether a restore adds what the target lacks here. It adds nothing to a module, or beside a `state_dict`."""

    def at(self, key: Hashable) -> _Site:
        return _Site((*self.path, key), (*self.place, key), self.is_data)

    def in_field(self, name: str, *, is_data: bool) -> _Site:
        return _Site(self.path, (*self.place, (name,)), is_data)


class OwnPart:
    def __init__(self, target: object, root: Node, saved: SavedParts, matcher: TreeMatcher) -> None:
        self._saved, self._matcher = saved, matcher
        self._record = Record(matcher.context.checkpoint.records, matcher.context.checkpoint.root_path)
        self.claims = Claims()
        self._optimizers = OptimizerParts(self.claims, saved)
        self._changes: dict[int, tuple[Node, dict[int, Node]]] = {}
        """For each container, what becomes of the entries at some positions: a gap, or `ABSENT`."""
        self._visited: dict[int, Any] = {}
        """The live value for each node, by the node's id."""
        self._waiting = deque[tuple[Any, Node, _Site]]([(target, root, _Site())])
        self._keyed_by_objects: list[tuple[Mapping[Any, Any], Node, _Site]] = []
        while self._waiting or self._keyed_by_objects:
            if self._waiting:
                self._visit(*self._waiting.popleft())
            else:
                self._entries(*self._keyed_by_objects.pop())
        self._optimizers.claim(self._visited)

    def cut(self, best: Mapping[Place, Claim]) -> None:
        """Take out of the tree what is other ranks'."""
        self.claims.yield_to(best)
        for container, changes in self._changes.values():
            _change(container, changes)
        self._optimizers.cut()

    def _visit(self, live: Any, node: Node, site: _Site) -> None:
        if type(live) in PLAIN or is_plain(node) or id(node := follow(node)) in self._visited:
            return
        self._visited[id(node)] = live = codec_for(type(live)).unwrap(live)
        if has_kind(node, Kind.TENSOR, Kind.MEMBER, Kind.GAP) or is_per_rank(live):
            return
        if is_module(live):
            self._module(live, node, site._replace(is_data=False))
        elif can_load_state(live):
            self._stateful(live, node, site)
        else:
            self._data(live, node, site)

    def _module(self, live: Any, node: Node, site: _Site) -> None:
        codec = codec_for(type(live))
        if container_base(listed := _state_dict_in(node)) == "dict":
            self._optimizers.note_names(weights := codec.live_part(live, "state_dict"))
            self._entries(weights, _items_in(listed), site.in_field("state_dict", is_data=False))
        if has_kind(node, Kind.MODULE):
            for field in (each for each in _MEMBERS if each in node):
                self._entries(codec.live_part(live, field), node[field], site)
            self._entries(vars(live), node.get("attributes"), site)

    def _stateful(self, live: Any, node: Node, site: _Site) -> None:
        state, is_optimizer = _state_dict_in(node), self._optimizers.add(live, node, site.place)
        if has_tag(node, "torch.scheduler"):
            self._optimizers.add_scheduler(node)
        elif not (is_optimizer and _has_groups(state)) and self._matcher.scope.selection.may_include(
            site.path
        ):
            self._data(live.state_dict(), state, site.in_field("state_dict", is_data=site.is_data))
        own, beside = attributes_of(live), site._replace(is_data=False)
        for name, child in entries(node.get("attributes")) if has_field(node, "state_dict") else ():
            if name in own and not (is_optimizer and name in ("state", "param_groups")):
                self._waiting.append((own[name], child, beside.at(name)))

    def _data(self, live: Any, node: Node, site: _Site) -> None:
        if self._optimizers.add(live, node, site.place):
            return
        base = container_base(node)
        if base in ("list", "tuple") and isinstance(live, list | tuple):
            self._sequence(live, node, site)
        elif base == "dict" and isinstance(live, Mapping):
            arguments = entries_of(live) or {}, _items_in(node), site
            if all(is_plain(key) for key, _ in entries(node)):
                self._entries(*arguments)
            else:
                self._keyed_by_objects.append(arguments)
        if has_tag(node, "object", "collection"):
            self._entries(
                attributes_of(live), node.get("attributes"), site.in_field("attributes", is_data=site.is_data)
            )

    def _sequence(self, live: Any, node: Node, site: _Site) -> None:
        """A list of data that is shorter than the stored one is to be filled up, whatever other ranks' are."""
        for position, (_, child) in enumerate(entries(node)):
            if position < len(live) and not is_plain(child):
                self._entry(live[position], node, position, position, child, site.at(position))
            elif position >= len(live) and (
                self._saved.claim(node, position) is not None or self._matcher.holds_state(child)
            ):
                self._entry(ABSENT, node, position, position, child, site.at(position))

    def _entries(self, current: Mapping[Any, Any], node: Node, site: _Site) -> None:
        for position, (key, child) in enumerate(entries(node)):
            if is_plain(key):
                self._entry(current.get(key, ABSENT), node, position, key, child, site.at(key))
            elif (live_key := self._live_key(follow(key))) is not ABSENT or is_tensor(follow(key)):
                inner = site.at(position)._replace(place=(*site.place, ("key", position)))
                self._entry(current.get(live_key, ABSENT), node, position, key, child, inner)

    def _live_key(self, key: Node) -> Any:
        """Return a parameter of the target's, or a value that takes nothing to build; else `ABSENT`."""
        if id(key) in self._visited:
            return self._visited[id(key)]
        needs = scan([key])
        return ABSENT if needs.names or needs.arrays or needs.gaps else self._matcher.load(key)[0]

    def _entry(self, live: Any, container: Node, position: int, key: Node, child: Node, site: _Site) -> None:
        if live is not ABSENT and not self._is_placeholder(live, child):
            self.claims.live.add(site.place)
            self._waiting.append((live, child, site))
            return
        claim, scope = self._saved.claim(container, key), self._matcher.scope
        drop = functools.partial(self._drop, live, container, position)
        is_anothers = claim is Claim.NONE and site.is_data and scope.is_collective and scope.has_other_ranks
        report = functools.partial(self._drop_and_report, drop, site.path) if is_anothers else None
        self.claims.lacking[site.place] = Lack(claim or Claim.NONE, drop, report)

    def _is_placeholder(self, live: Any, node: Node) -> bool:
        """`None`, or a layer with no weights such as `Identity`, where another stage has a real one."""
        if live is None:
            return not (is_plain(node) or has_kind(node, Kind.VALUE))
        if not (is_module(live) and has_field(node := follow(node), "class")):
            return False
        live = codec_for(type(live)).unwrap(live)
        is_other = not self._matcher.means(node["class"], codec_for(type(live)).stored_class(live))
        return is_other and not (list(live.parameters()) or list(live.buffers()))

    def _drop(self, live: Any, container: Node, position: int) -> None:
        _, changes = self._changes.setdefault(id(container), (container, {}))
        changes[position] = ABSENT if live is ABSENT else gap_in(self._record, "it is another rank's")

    def _drop_and_report(self, drop: Callable[[], None], path: TreePath) -> None:
        """It was the entry of a rank that is gone, and must not be added to all the others."""
        drop()
        if self._matcher.scope.selection.may_include(path):
            self._matcher.unexpected(path)


def _state_dict_in(node: Node) -> Node:
    """The node itself, if just the `state_dict` was saved."""
    return follow(node["state_dict"]) if has_field(node, "state_dict") else node


def _items_in(node: Node) -> Node:
    """A subclass of `dict` has its entries in a node of their own."""
    return follow(node["items"]) if has_field(node, "items") else node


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
