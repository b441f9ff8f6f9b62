"""The match phase of a restore: pair live objects with nodes, and collect the plan. Nothing live changes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from recordable.engine.codec import Codec, has_state_dict
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.engine.live import PLAIN, holds_state, reachable
from recordable.engine.memory import uncollected
from recordable.engine.plan import Keep, Match, Operation, Pending, Replace, RestorePlan, Value
from recordable.engine.registry import codec_for, reader_of
from recordable.errors import RebuildError
from recordable.format.records import Node, Tagged, entries, follow, has_field, has_kind, has_tag, is_plain
from recordable.format.scan import scan
from recordable.format.tags import Kind
from recordable.names import full_classname, importable_name
from recordable.paths import Selection, TreePath

_Operations: TypeAlias = list["Operation | _Operations"]
_Deferred: TypeAlias = tuple[_Operations, Callable[..., object], tuple[Any, ...]]


def _flattened(operations: _Operations) -> Iterator[Operation]:
    for each in operations:
        yield from _flattened(each) if isinstance(each, list) else (each,)


class TreeMatcher:
    def __init__(self, context: LoadContext, selection: Selection, *, is_collective: bool = False) -> None:
        self.context, self.selection, self.is_collective = context, selection, is_collective
        self.plan = RestorePlan()
        self.stored = TreeDecoder(context, device="cpu")
        """Builds values just as they were saved."""
        self.bound = TreeDecoder(context)
        """Builds values that refer to the live objects wherever the saved ones referred to theirs."""
        self.in_place = False
        """Whether the value that is being matched has no container that a new one could be put in."""
        self.replaces_custom_save = False
        """Whether an object that saved itself will be replaced, with whatever parameters it holds."""
        self._supplied: set[type] = set()
        self._first_nodes: dict[Hashable, Node] = {}
        self._operations: _Operations = []
        self._adding_to = self._operations
        self._awaiting_keys: deque[_Deferred] = deque()
        self._deferred: deque[_Deferred] = deque()

    def match_all(self, targets: Iterable[tuple[object, Node]]) -> RestorePlan:
        with uncollected():
            for live, node in targets:
                self.plan.roots.append(Match((), live, node, self.match(live, node, (), in_place=True)))
            while queue := self._awaiting_keys or self._deferred:
                self._adding_to, match, arguments = queue.popleft()
                match(*arguments)
        self.plan.operations += _flattened(self._operations)
        self.selection.check_all_matched()
        return self.plan

    # What codecs call.

    def match(
        self, live: Any, node: Node, path: TreePath, *, in_place: bool = False, always: bool = False
    ) -> Value:
        """Have the live value's codec match it with a node, and return what belongs in its place.

        Args:
            in_place: The caller could not put another object in its place.
            always: Selectors cannot leave it out.
        """
        if not (always or self.selection.includes(path)):
            return Keep(live)
        if type(live) in PLAIN and type(node) in PLAIN and not in_place:  # Lists of numbers can be long.
            return Replace(node, path)
        node = follow(node)
        if has_kind(node, Kind.GAP):
            self.stand_in(live, node)
            return Keep(live)
        codec = codec_for(type(live))
        if isinstance(node, Tagged) and node.tag != codec.tag:
            with suppress(RebuildError):  # A later release's tag is an obstacle; a missing package is not.
                reader_of(node, self.context.packages)
        self.supply(live)
        outer, self.in_place = self.in_place, in_place
        try:
            if is_plain(node) or not codec.has_identity:
                return codec.match(live, node, path, self)
            return self._match_once(live, node, path, codec)
        finally:
            self.in_place = outer

    def _match_once(self, live: Any, node: Node, path: TreePath, codec: Codec) -> Value:
        if (match := self.plan.matches.get((id(node), id(live)))) and match.value:  # Shared, or a cycle.
            return match.value
        is_taken = self._first_nodes.setdefault(id(live), node) is not node
        if is_taken and not (codec.checks_ties or isinstance(live, tuple)):
            if holds_state(live, counts_arrays=False):
                return self.mismatch(live, path, "one object in the target, but stored as two")
            return self.replace(live, node, path)
        pending = Pending(Keep(live))
        match = self.plan.matches[id(node), id(live)] = Match(path, live, node, pending)
        pending.value = match.value = codec.match(live, node, path, self)
        return match.value

    def replace(self, live: Any, node: Node, path: TreePath) -> Value:
        """Put a new object in the place of one that cannot be filled, if that drops no state."""
        if self.in_place:
            problem = f"a {type(live).__name__} cannot be changed in place; use `load`, or put it in a dict"
            return self.mismatch(live, path, problem)
        if live is not None and (has_field(node, "state_dict") or has_state_dict(live)):
            return self.wrong_kind(live, node, path)
        self.replaces_custom_save |= live is not None and has_kind(node, Kind.CUSTOM_SAVE)
        if not isinstance(live, str | int | float | None):
            self.supply(live, deeply=True)
        return Replace(node, path)

    def add(self, operation: Operation) -> Value:
        """Add an operation to the plan. Its live object stays where it is."""
        self._adding_to.append(operation)
        return Keep(operation.live)

    def defer(self, match: Callable[..., object], *arguments: Any, needs_keys: bool = False) -> None:
        """Go on matching once the rest of the target is paired.

        A dict that `needs_keys` from there goes first, and its operations keep their place in the plan: the
        `__setstate__` of its owner must find it filled.
        """
        if needs_keys:
            self._adding_to.append(reserved := _Operations())
            self._awaiting_keys.append((reserved, match, arguments))
        else:
            self._deferred.append((self._operations, match, arguments))

    def selects(self, path: TreePath) -> bool:
        return self.selection.includes(path)

    def entries(self, node: Node) -> dict[Any, Node]:
        """Return the entries of a container's node, under the keys that they have in the target."""
        pairs = entries(node)
        keys = self.bound.load([key for key, _ in pairs])
        return {key: value for key, (_, value) in zip(keys, pairs, strict=True)}

    def pair(self, live: object, node: Node, path: TreePath) -> None:
        """Note that the live object stays, and is what the node stands for from now on."""
        self.bound.built.setdefault(id(node), live)
        if (id(node), id(live)) not in self.plan.matches:
            self.plan.matches[id(node), id(live)] = Match(path, live, node)

    def refer(self, live: object, node: Node, path: TreePath) -> None:
        """The same for an object that is someone else's to restore, unless the node is stored right here."""
        self.bound.built.setdefault(id(node), live)
        self.plan.referred.setdefault(id(node), Match(path, live, node))

    def redirect(self, node: Node, inner: Node) -> None:
        """Note that all of a node's content is in another, which is matched and accounted for in its stead."""
        self.plan.redirected[id(node)] = inner

    def counterpart(self, node: Node) -> Any:
        """Return the live object that a node was paired with, or None."""
        node = follow(node)
        is_unbuilt = id(node) not in self.bound.built
        if is_unbuilt and has_kind(node, Kind.MEMBER) and self.counterpart(node["of"]) is not None:
            return self.bound.load([node])[0]
        return self.bound.built.get(id(node))

    def stand_in(self, value: object, node: Node, *, is_live: bool = True) -> None:
        """Let `value` be what loading the node gives: a live one for a gap, or one that is loaded already."""
        self.stored.remember(node, value)
        if is_live:
            self.bound.remember(node, value)

    def first_source(self, key: Hashable, node: Tagged) -> Tagged:
        """Return the first node that was meant for the live memory that `key` names."""
        first = self._first_nodes.setdefault((key,), node)
        return first if isinstance(first, Tagged) else node

    def holds_state(self, node: Node) -> bool:
        """Whether building the node would make a module, an optimizer or the like that the target lacks."""
        if is_plain(node) or has_tag(node, "ref"):  # What is stored elsewhere can be referred to again.
            return False
        return scan([node], self.bound.built).holds_state

    def load(self, *nodes: Node) -> list[Any]:
        """Return the values that `AsStored` will give, to check them."""
        return self.stored.load(nodes)

    def preview(self, node: Node) -> Any:
        """Return a value like the one that `Build` will give, to try something out on."""
        trial = TreeDecoder(self.context)
        trial.built.update(self.bound.built)
        return trial.load([node])[0]

    def means(self, name: str, cls: type) -> bool:
        """Whether a stored name is that of a live class."""
        return self.context.importer.means(name, cls)

    def supply(self, live: object, *, deeply: bool = False) -> None:
        """Let the classes and functions that the target holds be loaded without trust."""
        importer = self.context.importer
        enters_state = deeply and codec_for(type(live)).declared.kind is Kind.CUSTOM_SAVE
        for each in reachable(live, enters_state=enters_state) if deeply else (live,):
            if type(each) not in self._supplied:
                self._supplied.add(type(each))
                importer.supply(full_classname(type(each)), type(each))
            if callable(each) and not has_state_dict(each) and (name := importable_name(each)):
                importer.supply(name, each)

    def expect(self, owner: object, loaded: object, path: TreePath) -> None:
        """Have the attribute that `path` ends in compared, at the end, with a value that has no node."""
        self.plan.expected.append((path, owner, loaded))

    def missing(self, path: TreePath) -> None:
        self.plan.missing.append(path)

    def unexpected(self, path: TreePath) -> None:
        self.plan.unexpected.append(path)

    def different(self, path: TreePath) -> None:
        self.plan.different.append(path)

    def mismatch(self, live: object, path: TreePath, problem: str) -> Value:
        self.plan.problems.append((path, problem))
        return Keep(live)

    def wrong_kind(self, live: object, node: Node, path: TreePath) -> Value:
        kind = node.get("class", node.tag) if isinstance(node, Tagged) else type(node).__name__
        return self.mismatch(live, path, f"stored as {kind}, but the target has {type(live).__name__}")
