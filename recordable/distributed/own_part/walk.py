"""Walk the stored tree beside this rank's target, as far as a save would have united it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

from recordable.codecs.python.state import attributes_of
from recordable.codecs.python.stateful import can_load_state
from recordable.distributed.own_part.claims import Claim, Claims, Lack, Place
from recordable.distributed.own_part.optimizers import OptimizerParts, is_optimizer_state
from recordable.distributed.own_part.saved import SavedParts, gap_in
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
    has_field,
    has_kind,
    has_tag,
    is_plain,
    is_tensor,
)
from recordable.format.scan import scan
from recordable.format.tags import Kind

_MEMBERS = ("parameters", "buffers", "modules")
_SEQUENCES = ("list", "tuple")


class OwnPart:
    def __init__(self, target: object, root: Node, saved: SavedParts, matcher: TreeMatcher) -> None:
        self._saved, self._matcher = saved, matcher
        self._record = Record(matcher.context.checkpoint.records, matcher.context.checkpoint.root_path)
        self.claims = Claims()
        self._optimizers = OptimizerParts(self.claims, saved)
        self._dropped: dict[int, tuple[Node, dict[int, Node]]] = {}
        """For each container, what becomes of the entries at some positions: a gap, or `ABSENT`."""
        self._visited: dict[int, object] = {}
        self._waiting = deque[tuple[Any, Node, Place]]([(target, root, ())])
        self._keyed_by_objects: list[tuple[Mapping[Any, Any], Node, Place]] = []
        while self._waiting:
            self._visit(*self._waiting.popleft())
            while self._keyed_by_objects and not self._waiting:
                self._entries(*self._keyed_by_objects.pop())
        self._optimizers.claim()

    def cut(self, best: Mapping[Place, Claim]) -> None:
        """Take out of the tree what is other ranks'."""
        self.claims.yield_to(best)
        for container, changes in self._dropped.values():
            _change(container, changes)
        self._optimizers.cut()

    def _visit(self, live: Any, node: Node, place: Place) -> None:
        if type(live) in PLAIN or is_plain(node) or id(node := follow(node)) in self._visited:
            return
        self._visited[id(node)] = live = codec_for(type(live)).unwrap(live)
        if is_tensor(node):
            self._optimizers.note_weight(node, live)
        elif is_per_rank(live) or has_kind(node, Kind.GAP):
            return
        elif is_module(live):
            self._module(live, node, place)
        elif can_load_state(live):
            self._stateful(live, node, place)
        elif is_optimizer_state(live):
            self._optimizers.add(live, node, place)
            self._container(live, node, place)
        else:
            self._container(live, node, place)
            if has_tag(node, "object", "collection"):
                self._attributes(attributes_of(live), node, place)

    def _module(self, live: Any, node: Node, place: Place) -> None:
        codec = codec_for(type(live))
        listed = node["state_dict"] if has_field(node, "state_dict") else node
        if container_base(listed := follow(listed)) == "dict":
            weights = codec.live_part(live, "state_dict")
            self._optimizers.note_names(weights)
            self._entries(weights, _items_of(listed), (*place, "state_dict"))
        if has_kind(node, Kind.MODULE):
            for field in (each for each in _MEMBERS if each in node):
                self._entries(codec.live_part(live, field), node[field], place)
            self._attributes(vars(live), node, place)

    def _stateful(self, live: Any, node: Node, place: Place) -> None:
        state = node["state_dict"] if has_field(node, "state_dict") else node
        if has_tag(node, "torch.scheduler"):
            self._optimizers.add_scheduler(node)
        elif isinstance(getattr(live, "param_groups", None), list) and self._optimizers.add(
            live, node, place
        ):
            if not self._optimizers.is_in_torchs_form(state):
                self._waiting.append((live.state_dict(), state, (*place, "state_dict")))
        elif self._matcher.scope.selection.includes(place):
            self._visited.pop(id(state), None)
            self._waiting.append((live.state_dict(), state, (*place, "state_dict")))
        own = attributes_of(live)
        for name, child in node.get("attributes", {}).items() if has_field(node, "state_dict") else ():
            if name in own and not (name in ("state", "param_groups") and "params" in node):  # type: ignore[operator]
                self._waiting.append((own[name], child, (*place, name)))

    def _attributes(self, current: Mapping[str, Any], node: Tagged, place: Place) -> None:
        if "attributes" in node:
            self._entries(current, node["attributes"], place)

    def _container(self, live: Any, node: Node, place: Place) -> None:
        base, current = container_base(node), entries_of(live)
        if current is None or isinstance(live, Mapping) != (base == "dict"):
            return
        if base in _SEQUENCES and isinstance(live, list | tuple):
            self._sequence(dict(enumerate(live)), node, place)
        elif base == "dict" and all(is_plain(key) for key, _ in entries(node)):
            self._entries(current, _items_of(node), place)
        elif base == "dict":  # Once the parameters are known.
            self._keyed_by_objects.append((current, _items_of(node), place))

    def _sequence(self, current: Mapping[int, Any], node: Node, place: Place) -> None:
        """Data that has grown is no other rank's, just because that rank's has not been cut back."""
        for position, (_, child) in enumerate(entries(node)):
            if is_plain(child):
                continue
            is_known = position in current or self._saved.claim(node, position) is not None
            if is_known or self._matcher.holds_state(child):
                self._entry(
                    current.get(position, ABSENT), node, position, position, child, (*place, position)
                )

    def _entries(self, current: Mapping[Any, Any], node: Node, place: Place) -> None:
        for position, (key, child) in enumerate(entries(node)):
            live_key = key if is_plain(key) else self._live_key(follow(key))
            step = key if is_plain(key) else ("key", position)
            if live_key is not ABSENT or is_tensor(follow(key)):
                self._entry(current.get(live_key, ABSENT), node, position, key, child, (*place, step))

    def _live_key(self, key: Node) -> Hashable:
        if id(key) in self._visited:
            return self._visited[id(key)]  # type: ignore[return-value]
        needs = scan([key])
        return ABSENT if needs.names or needs.arrays or needs.gaps else self._matcher.load(key)[0]  # type: ignore[no-any-return]

    def _entry(self, live: Any, container: Node, position: int, key: Node, child: Node, place: Place) -> None:
        if live is not ABSENT and not self._is_placeholder(live, child):
            self.claims.live.add(place)
            self._waiting.append((live, child, place))
            return
        claim = self._saved.claim(container, key)
        drop = functools.partial(self._drop, live, container, position)
        report = functools.partial(self._drop_and_report, drop, place) if claim is Claim.NONE else None
        is_shared_out = self._matcher.scope.is_collective and self._matcher.scope.has_other_ranks
        self.claims.lacking[place] = Lack(claim or Claim.NONE, drop, report if is_shared_out else None)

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
        changes = self._dropped.setdefault(id(container), (container, {}))[1]
        changes[position] = ABSENT if live is ABSENT else gap_in(self._record)

    def _drop_and_report(self, drop: functools.partial[None], place: Place) -> None:
        """It was the entry of a rank that is gone, and must not be added to all the others."""
        drop()
        if self._matcher.selects(path := _as_path(place)):
            self._matcher.unexpected(path)


def _as_path(place: Place) -> Place:
    if "state_dict" not in place:
        return place
    depth = place.index("state_dict")
    return *place[:depth], *(part for key in place[depth + 1 :] for part in _steps(key))


def _steps(key: Hashable) -> list[Any]:
    return key.split(".") if isinstance(key, str) else [key]


def _items_of(node: Node) -> Node:
    """A subclass of `dict` has its entries in a node of their own."""
    return follow(node["items"]) if has_field(node, "items") else node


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
