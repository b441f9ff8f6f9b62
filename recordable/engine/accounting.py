"""The accounting rule: a restore leaves nothing behind without saying so.

Each selected stored value is consumed by an operation, equal to its live value, or named in the report. So is
each live tensor, and each live object with state.

One walk over the stored tree and the target checks this. It goes by the fields that the format declares and by
the operations in the plan, never by what a codec meant to do. It runs last, since only then can it be seen what
an object's own `load_state_dict` has set.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, NamedTuple

from recordable.engine.codec import ABSENT, ArrayCodec
from recordable.engine.decoder import TreeDecoder
from recordable.engine.live import are_equal, entries_of, is_state, reachable
from recordable.engine.match import Matcher
from recordable.engine.memory import uncollected
from recordable.engine.plan import Replace
from recordable.engine.registry import codec_for, reader_of
from recordable.engine.unpack import Wanted, unpack
from recordable.errors import CorruptError, StorageError
from recordable.format.records import Node, Tagged, entries, follow, has_kind, has_tag, is_plain
from recordable.format.tags import Kind, Role
from recordable.names import importable_name
from recordable.paths import TreePath

_BY_PARTS = (Kind.CONTAINER, Kind.OBJECT, Kind.MODULE)
_AUXILIARY = ("shell", "versions", "params", "members")
"""Fields that serve the loading of other fields. Only their arrays count."""


class Consumption(NamedTuple):
    """What the operations of a plan take from the checkpoint."""

    nodes: set[int]
    views: set[Hashable]
    """A `state_dict` holds other tensors than its object does, over the same bytes. See `view_of`."""
    replaced: dict[TreePath, Node]
    """The places that get a new value. Numbers and strings have no identity, and are known only by these."""
    handed: set[int]
    """The ids of the live objects that load their own state."""


class _Visit(NamedTuple):
    live: Any
    node: Node
    path: TreePath
    subject: TreePath | None = None
    """The outermost value around it that was never matched. A difference anywhere inside is reported as that."""
    is_handed: bool = False
    """Whether it is inside an object that loads its own state, where a consumed value may have been copied."""
    arrays_only: bool = False
    """Whether it is inside bookkeeping."""


def view_of(node: Tagged) -> Hashable:
    array = node.array
    return (
        (array.chunks[0], repr((array.dtype, array.shape, array.strides))) if array and array.view else None
    )


def unaccounted(matcher: Matcher, consumption: Consumption) -> list[TreePath]:
    """Return the paths that break the rule, and so have to be added to the report."""
    with uncollected():
        return _Audit(matcher, consumption).run()


class _Audit:
    def __init__(self, matcher: Matcher, consumption: Consumption) -> None:
        plan = matcher.plan
        self._matcher, self._plan, self._selects = matcher, plan, matcher.selection.includes
        self._consumed, self._views, self._replaced, self._handed = consumption
        self._reported = {*plan.missing, *plan.unexpected, *plan.different}
        self._above_reported = {path[:depth] for path in self._reported for depth in range(len(path))}
        self._matches = {
            key: each for key, each in plan.matches.items() if not isinstance(each.value, Replace)
        }
        self._matched_at = {(id(each.node), each.path) for each in self._matches.values()}
        self._matched_nodes = {node for node, _ in self._matches}
        self._visited: dict[tuple[int, int, bool], object] = {}
        self._judged: set[int] = set()
        self._found: dict[TreePath, None] = {}
        self._stack: list[_Visit] = []

    def run(self) -> list[TreePath]:
        # The roots lead to nearly every match, but not to one that is mentioned only in bookkeeping.
        for match in (*self._plan.roots, *self._matches.values()):
            if id(match.node) not in self._judged:
                self._stack.append(_Visit(match.live, match.node, match.path))
            while self._stack:
                visit = self._stack.pop()
                if visit.subject not in self._found and self._selects(visit.path):
                    self._require(
                        self._is_accounted, visit, path=visit.path if visit.subject is None else visit.subject
                    )
        for path, live, loaded in self._plan.expected:
            self._require(are_equal, live, loaded, path=path)
        return list(self._found)

    def _require(self, test: Callable[..., bool], *arguments: object, path: TreePath) -> None:
        try:
            if test(*arguments):
                return
        except (CorruptError, StorageError, MemoryError):
            raise
        except Exception:  # What cannot be loaded or looked into is not known to be equal.
            pass
        self._found[path] = None

    def _is_accounted(self, visit: _Visit) -> bool:
        """Judge the value itself, and queue what is inside it."""
        live, mention, path, subject, is_handed, arrays_only = visit
        node = follow(mention)
        node = self._plan.redirected.get(id(node), node)
        if self._replaced.get(path, ABSENT) is node or has_kind(node, Kind.GAP):
            return True
        if is_plain(node):
            return (
                arrays_only
                or path in self._reported
                or (isinstance(live, str | int | float | None) and live == node)
            )
        if arrays_only and has_tag(mention, "ref") and id(node) in self._matched_nodes:
            return True  # It is visited where it was matched.
        if (referred := self._plan.referred.get(id(node))) and (arrays_only or referred.live is live):
            if has_tag(mention, "ref"):
                return True
            live, path = referred.live, referred.path if arrays_only else path

        codec = codec_for(type(live))
        live = codec.unwrap(live)
        match = self._matches.get((id(node), id(live)))
        is_matched = match is not None or (id(node), path) in self._matched_at
        if path in self._reported and not is_matched:
            return True
        if (key := (id(node), id(live), arrays_only)) in self._visited:
            return True
        self._visited[key] = live
        if is_matched and not arrays_only:
            self._judged.add(id(node))
        is_handed = is_handed or id(live) in self._handed
        if live is ABSENT and (path in self._above_reported or (is_handed and has_kind(node, Kind.MODULE))):
            arrays_only = True  # Its weights are in the report, or its owner has put them elsewhere.
        if is_matched:
            subject, path = None, match.path if match else path
        elif subject is None and not arrays_only:
            subject = path
        visit = _Visit(live, node, path, subject, is_handed, arrays_only)

        is_by_parts = not isinstance(node, Tagged) or (
            node.kind in _BY_PARTS and "set" not in node.get("base", "")
        )
        if id(node) in self._consumed and not (is_matched and has_kind(node, Kind.TENSOR)):
            is_new = not is_matched and self._matcher.bound.built.get(id(node), ABSENT) is live
            if (
                is_new
                or (is_matched and not is_by_parts)
                or ((is_handed or arrays_only) and not has_kind(node, Kind.MODULE))
            ):
                return True
        self._require(self._judge, visit, is_matched, is_by_parts, path=path if subject is None else subject)
        return True

    def _judge(self, visit: _Visit, is_matched: bool, is_by_parts: bool) -> bool:
        live, node, arrays_only = visit.live, visit.node, visit.arrays_only
        if not isinstance(node, Tagged) or is_by_parts:
            if not (arrays_only or is_matched or self._is_same_class(live, node)):
                return False
            return self._enter(visit)
        is_copied = is_matched and id(node) in self._consumed
        if node.kind is Kind.TENSOR and is_matched and not is_copied and self._feeds_an_operation(node):
            return self._enter(visit)
        if node.array or node.kind is Kind.TENSOR:
            is_copied = is_copied or (visit.is_handed and view_of(node) in self._views)
            if not (is_copied or self._is_equal(live, node)):
                return False
            return node.kind is not Kind.TENSOR or self._enter(visit, only=("attributes", "state"))
        if node.kind is Kind.PICKLE and (
            arrays_only or inspect.isroutine(live) or isinstance(live, functools.partial)
        ):
            # Code is kept, as for a gap.
            return self._enter(visit._replace(arrays_only=True), only=("outside",))
        if is_matched and node.kind is Kind.CONTAINER:
            return self._enter(visit)
        if is_matched and node.kind is Kind.MEMBER and id(follow(node["of"])) in self._matched_nodes:
            return True
        if arrays_only or (is_matched and self._feeds_an_operation(node)):
            return self._enter(visit._replace(arrays_only=True))
        return self._is_equal(live, node)

    def _enter(self, visit: _Visit, only: Container[str] | None = None) -> bool:
        """Queue each field's nodes with their live counterparts, and look for live state that has no node."""
        live, node = visit.live, visit.node
        codec = codec_for(type(live))
        fields: list[tuple[str, Role, Node]] = [("items", Role.ENTRIES, node)]
        if isinstance(node, Tagged):
            absent = (
                name
                for name, each in node.declared.fields.items()
                if each.role is Role.NAMED and name not in node
            )
            fields = [*node.content(), *((name, Role.NAMED, {}) for name in absent if "state" not in node)]
        below: list[_Visit] = []
        for name, role, part in fields:
            if only is not None and name not in only:
                continue
            is_quiet = name in _AUXILIARY or (name == "state" and codec.is_bookkeeping(live, name))
            inner = visit._replace(arrays_only=True) if is_quiet else visit
            if inner.arrays_only and (is_plain(part) or id(follow(part)) in self._consumed):
                continue
            if role is Role.RESTATED and self._adds_nothing(part, visit):
                continue
            counterpart = (
                ABSENT if live is ABSENT else codec.live_part(live, "items" if role is Role.ENTRIES else name)
            )
            is_spread = type(part) is dict and role is not Role.STEP and id(part) not in self._matched_nodes
            if role in (Role.ENTRIES, Role.NAMED) or (is_spread and id(part) not in self._consumed):
                if role is Role.ENTRIES and not inner.arrays_only and entries_of(counterpart) is None:
                    return False
                stored = entries(node if role is Role.ENTRIES else part)
                if not self._align(inner, stored, entries_of(counterpart) or {}, name, role, below):
                    return False
            else:
                below.append(
                    inner._replace(
                        live=counterpart,
                        node=part,
                        path=(*visit.path, name) if role is Role.STEP else visit.path,
                    )
                )
        self._stack += reversed(below)
        return True

    def _align(
        self,
        holder: _Visit,
        stored: list[tuple[Any, Node]],
        current: Mapping[Any, Any],
        field: str,
        role: Role,
        below: list[_Visit],
    ) -> bool:
        """Pair the stored entries of one field with the live ones by their keys."""
        live, _, path, subject, is_handed, arrays_only = holder
        codec, keys = codec_for(type(live)), []
        has_attributes = role is not Role.ENTRIES and field != "state_dict"
        for key, child in stored:
            if not is_plain(key):
                below.append(holder._replace(live=ABSENT, node=key, arrays_only=True))
                (key,) = self._matcher.bound.load([key])
            keys.append(key)
            place = (*path, *codec.steps(key))
            if self._replaced.get(place, ABSENT) is not child:
                is_quiet = arrays_only or (has_attributes and codec.is_bookkeeping(live, key))
                below.append(_Visit(current.get(key, ABSENT), child, place, subject, is_handed, is_quiet))
        for key in () if arrays_only else current.keys() - keys:
            place = (*path, *codec.steps(key))
            if not self._selects(place) or place in self._reported or place in self._above_reported:
                continue
            if role is Role.ENTRIES and subject is not None:
                return False
            if not (is_handed or codec.is_bookkeeping(live, key)) and self._has_unmatched_state(current[key]):
                self._found[place if subject is None else subject] = None
        return True

    def _feeds_an_operation(self, node: Tagged) -> bool:
        parts = [
            each for _, _, part in node.content() for each in (part, *(item for _, item in entries(part)))
        ]
        return any(id(follow(each)) in self._consumed for each in parts)

    def _adds_nothing(self, restated: Node, visit: _Visit) -> bool:
        """Spares a second call of `state_dict`, which for a large model takes longer than all the rest."""
        if visit.subject is not None or is_plain(restated):
            return False
        return id(follow(restated)) in self._consumed or all(
            id(follow(each)) in self._consumed for _, each in entries(restated)
        )

    def _has_unmatched_state(self, live: object) -> bool:
        return any(is_state(each) and id(each) not in self._matched_objects for each in reachable(live))

    @functools.cached_property
    def _matched_objects(self) -> set[int]:
        return {live for _, live in self._matches} | set(map(id, self._matcher.bound.built.values()))

    def _is_same_class(self, live: Any, node: Node) -> bool:
        if live is ABSENT:
            return False
        if not isinstance(node, Tagged) or node.kind is Kind.CONTAINER or (name := node.class_name) is None:
            return True
        return self._matcher.means(name, codec_for(type(live)).stored_class(live))

    def _is_equal(self, live: Any, node: Tagged) -> bool:
        """Load the node by itself and compare. No class is imported just to find that it is another."""
        matcher = self._matcher
        if node.kind is Kind.CODE:
            return (
                importable_name(live) == matcher.context.importer.renamed(node["class"])
                if "class" in node
                else callable(live)
            )
        if stored := node.array:
            codec, reader = codec_for(type(live)), reader_of(node, matcher.context.packages)
            if not (isinstance(codec, ArrayCodec) and isinstance(reader, ArrayCodec)):
                return False
            if list(getattr(live, "shape", stored.shape)) != stored.shape:
                return False
            ((_, loaded),) = unpack(
                [Wanted(None, stored, reader, box=codec.box_of(live))], matcher.context.checkpoint
            )
            return are_equal(live, loaded)
        is_paired = (id(node), id(live)) in self._matches and node.tag == codec_for(type(live)).tag
        if not ((is_paired and "class" not in node) or self._is_same_class(live, node)):
            return False
        matcher.supply(live, deeply=True)
        return are_equal(live, TreeDecoder(matcher.context, device="cpu").load([node])[0])
