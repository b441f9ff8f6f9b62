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
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Set
from typing import Any, NamedTuple

from recordable.engine.codec import ABSENT, ArrayCodec
from recordable.engine.decoder import TreeDecoder
from recordable.engine.holdings import holders_of
from recordable.engine.live import are_equal, entries_of, is_state
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import Replace
from recordable.engine.registry import codec_for, reader_of
from recordable.engine.unpack import Wanted, unpack
from recordable.errors import CorruptError, StorageError, problem_of, raise_if_out_of_memory
from recordable.format.nodes import container_base, entries, has_field, has_kind, has_tag, is_plain, view_of
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind, Role
from recordable.names import importable_name
from recordable.paths import TreePath, show

_BY_PARTS = (Kind.CONTAINER, Kind.OBJECT, Kind.MODULE)
_SETS = ("set", "frozenset")
_AUXILIARY = ("shell", "versions", "params", "members")
"""Fields that serve the loading of other fields. Only their arrays count."""


class Consumption(NamedTuple):
    """What the operations of a plan take from the checkpoint."""

    nodes: set[int]
    copied: set[int]
    """Those of the nodes whose elements the engine itself has put in a live tensor."""
    views: dict[Hashable, Node]
    """A `state_dict` holds other tensors than its object does, over the same bytes. See `view_of`."""
    replaced: dict[TreePath, Node]
    """The places that get a new value. Numbers and strings have no identity, and are known only by these."""
    handed: set[int]
    """The ids of the live objects that load their own state."""
    refilled: set[tuple[int, int]]
    """The ids of the nodes whose items all go into a live container, each with the id of that."""


class _Visit(NamedTuple):
    live: Any
    node: Node
    path: TreePath
    subject: TreePath | None = None
    """The outermost value around it that was never matched. A difference anywhere inside is reported as that."""
    is_handed: bool = False
    """Whether it is inside an object that loads its own state, which may have ignored what it was given."""
    arrays_only: bool = False
    """Whether it is inside bookkeeping."""
    is_matched: bool = False

    @property
    def reported_as(self) -> TreePath:
        return self.path if self.subject is None else self.subject


def unaccounted(matcher: TreeMatcher, consumption: Consumption) -> list[TreePath]:
    """Return the paths that break the rule, and so have to be added to the report."""
    return _Audit(matcher, consumption).run()


def _goes_by_parts(node: Node) -> bool:
    """Whether each of its parts has a live counterpart to be compared with. The items of a set have none."""
    if not isinstance(node, Tagged):
        return True
    return node.kind in _BY_PARTS and node.get("base") not in _SETS


def _fields_of(node: Node) -> list[tuple[str, Role, Node]]:
    """Return the fields that hold nodes. An object that had no attributes, say, may have live ones now."""
    if not isinstance(node, Tagged):
        return [("items", Role.ENTRIES, node)]
    named = [name for name, role in node.declared.content.items() if role is Role.NAMED and name not in node]
    return [*node.content(), *((name, Role.NAMED, {}) for name in named if "state" not in node)]


def _is_lost_state(gap: _Visit) -> bool:
    """Whether a gap stands for state, such as an environment's, rather than code. Only its first mention counts."""
    return codec_for(type(gap.live)).is_training_state and not has_tag(gap.node, "ref")


def _has_attribute(owner: object, name: str, loaded: object) -> bool:
    return are_equal(getattr(owner, name), loaded)


def _unmatched_state(matcher: TreeMatcher, matches: Iterable[tuple[int, int]]) -> Callable[[object], bool]:
    """Return a test of whether a live value holds state that no node stands for."""

    @functools.cache
    def matched() -> set[int]:
        built = (*matcher.bound.built.values(), *matcher.stored.built.values())
        return {live for _, live in matches} | set(map(id, built)) | matcher.plan.excused.keys()

    return holders_of(lambda each: is_state(each) and id(each) not in matched())


class _Audit:
    def __init__(self, matcher: TreeMatcher, consumption: Consumption) -> None:
        plan = matcher.plan
        self._matcher, self._plan, self._selects = matcher, plan, matcher.scope.selection.includes
        self._consumed, self._copied, self._views, self._replaced, self._handed, self._refilled = consumption
        self._reported = {*plan.missing, *plan.unexpected, *plan.different}
        self._above_reported = {path[:depth] for path in self._reported for depth in range(len(path))}
        self._matches = {key: m for key, m in plan.matches.items() if not isinstance(m.value, Replace)}
        self._visited: dict[tuple[int, int, bool], object] = {}
        self._judged: set[int] = set()
        self._found: dict[TreePath, None] = {}
        self._stack: list[_Visit] = []
        self._has_unmatched_state = _unmatched_state(matcher, self._matches)

    @functools.cached_property
    def _matched_at(self) -> set[tuple[int, TreePath]]:
        return {(node, match.path) for (node, _), match in self._matches.items()}

    @functools.cached_property
    def _matched_nodes(self) -> set[int]:
        return {node for node, _ in self._matches}

    def run(self) -> list[TreePath]:
        # The roots lead to nearly every match, but not to one that is mentioned only in bookkeeping.
        for match in (*self._plan.roots, *self._matches.values()):
            if id(match.node) not in self._judged:
                self._stack.append(_Visit(match.live, match.node, match.path))
            while self._stack:
                visit = self._stack.pop()
                if visit.subject not in self._found and self._selects(visit.path):
                    self._require(visit.reported_as, self._visit, visit)
        for path, owner, loaded in self._plan.expected:
            self._require(path, _has_attribute, owner, path[-1], loaded)
        return list(self._found)

    def _require(self, path: TreePath, test: Callable[..., bool], *arguments: object) -> None:
        """Report the path unless the test passes. What cannot be loaded or looked into is not known to be equal."""
        try:
            if test(*arguments):
                return
        except StorageError:
            raise
        except CorruptError as error:  # The restore has no use for these bytes, and is complete by now.
            message = f"{show(path)} could not be compared: {problem_of(error)}"
            self._matcher.context.warn_once("damage", message)
        except Exception as error:
            raise_if_out_of_memory(error)
        self._found[path] = None

    def _visit(self, visit: _Visit) -> bool:
        """Account for one value, and queue what is inside it. Only a plain one is judged right here."""
        node = follow(visit.node)
        node = self._plan.redirected.get(id(node), node)
        if has_kind(node, Kind.GAP):
            return not _is_lost_state(visit)
        if self._replaced.get(visit.path, ABSENT) is node:
            return True
        if is_plain(node):
            is_equal = isinstance(visit.live, str | int | float | None) and visit.live == node
            return is_equal or visit.arrays_only or visit.path in self._reported
        if (placed := self._place(visit, node)) and not self._is_consumed(placed):
            self._require(placed.reported_as, self._judge, placed)
        return True

    def _place(self, visit: _Visit, node: Node) -> _Visit | None:
        """Return the visit with all that the plan knows of the node; None if it is accounted for elsewhere."""
        live, path, subject, arrays_only = visit.live, visit.path, visit.subject, visit.arrays_only
        is_mention = has_tag(visit.node, "ref")
        if arrays_only and is_mention:  # It is judged where it is stored.
            return None
        if (referred := self._plan.referred.get(id(node))) and (arrays_only or referred.live is live):
            if is_mention:
                return None
            live, path = referred.live, referred.path if arrays_only else path

        live = codec_for(type(live)).unwrap(live)
        match = self._matches.get((id(node), id(live)))
        is_matched = match is not None or (id(node), path) in self._matched_at
        if (key := (id(node), id(live), arrays_only)) in self._visited:
            return None
        if path in self._reported and not is_matched:
            return None
        self._visited[key] = live
        if is_matched and not arrays_only:
            self._judged.add(id(node))

        is_handed = visit.is_handed or id(live) in self._handed
        if live is ABSENT and (path in self._above_reported or (is_handed and has_kind(node, Kind.MODULE))):
            arrays_only = True  # Its weights are in the report, or its owner has put them elsewhere.
        if is_matched:
            subject, path = None, match.path if match else path
        elif subject is None and not arrays_only:
            subject = path
        return _Visit(live, node, path, subject, is_handed, arrays_only, is_matched)

    def _is_consumed(self, visit: _Visit) -> bool:
        """Whether an operation has taken the value with all that is inside it."""
        node = visit.node
        if id(node) not in self._consumed:
            return False
        if visit.is_matched and has_kind(node, Kind.TENSOR):  # That was its elements. It may have attributes.
            return False
        # An object may keep what it was given under another name, and a bare `state_dict` has no other parts.
        is_bare_state = id(visit.live) in self._handed and container_base(node) == "dict"
        is_untraceable = is_bare_state or (visit.is_handed and visit.live is ABSENT)
        if (is_untraceable or visit.arrays_only) and not has_kind(node, Kind.MODULE):
            return True
        if visit.is_matched:
            return not _goes_by_parts(node)
        return self._matcher.bound.built.get(id(node), ABSENT) is visit.live

    def _judge(self, visit: _Visit) -> bool:
        """Whether a value that was not consumed whole is as it was saved. Its parts are judged in their turn."""
        live, node, is_matched = visit.live, visit.node, visit.is_matched
        if not isinstance(node, Tagged) or _goes_by_parts(node):
            return (visit.arrays_only or is_matched or self._is_same_class(live, node)) and self._enter(visit)
        if node.array or node.kind is Kind.TENSOR:
            return self._judge_array(visit, node)
        is_code = inspect.isroutine(live) or isinstance(live, functools.partial)
        if node.kind is Kind.PICKLE and (visit.arrays_only or is_code):  # Code is kept, as for a gap.
            return self._enter(visit._replace(arrays_only=True), only=("outside",))
        if is_matched and node.kind is Kind.CONTAINER:
            return self._enter(visit)
        if is_matched and node.kind is Kind.MEMBER and id(follow(node["of"])) in self._matched_nodes:
            return True
        if visit.arrays_only or (is_matched and self._feeds_an_operation(node)):
            return self._enter(visit._replace(arrays_only=True))
        return self._is_equal(live, node)

    def _judge_array(self, visit: _Visit, node: Tagged) -> bool:
        is_copied = visit.is_matched and id(node) in (self._copied if visit.is_handed else self._consumed)
        if node.kind is Kind.TENSOR and visit.is_matched and not is_copied and self._feeds_an_operation(node):
            return self._enter(visit)  # A wrapper, which is filled through the tensors inside it.
        if visit.is_handed and visit.live is ABSENT:
            return self._given(node) is not ABSENT
        if not (is_copied or self._is_equal(visit.live, node)):
            return False
        return node.kind is not Kind.TENSOR or self._enter(visit, only=("attributes", "state"))

    def _enter(self, visit: _Visit, only: Container[str] | None = None) -> bool:
        """Queue the nodes of each field with their live counterparts."""
        live, codec = visit.live, codec_for(type(visit.live))
        below: list[_Visit] = []
        for name, role, part in _fields_of(visit.node):
            if only is not None and name not in only:
                continue
            if role is Role.ENTRIES and (id(visit.node), id(live)) in self._refilled:
                continue
            is_quiet = name in _AUXILIARY or (name == "state" and codec.is_bookkeeping(live, name))
            inner = visit._replace(arrays_only=True) if is_quiet else visit
            if inner.arrays_only and (is_plain(part) or id(follow(part)) in self._consumed):
                continue
            if (role is Role.RESTATED or name == "state_dict") and self._adds_nothing(part, visit):
                continue
            field = "items" if role is Role.ENTRIES else name
            counterpart = ABSENT if live is ABSENT else codec.live_part(live, field)
            if role is Role.ENTRIES:
                if not self._align_items(inner, entries_of(counterpart), below):
                    return False
            elif role is Role.NAMED or self._is_spread(part, role):
                current = entries_of(counterpart) or {}
                are_attributes = name != "state_dict"
                surplus = self._align(inner, entries(part), current, below, are_attributes=are_attributes)
                # A module's own loading code may have filled weights that are stored under other names.
                if name == "attributes" or not visit.is_handed or visit.subject is not None:
                    self._report_state_among(surplus, inner)
            else:
                path = (*visit.path, name) if role is Role.STEP else visit.path
                below.append(inner._replace(live=counterpart, node=part, path=path))
        self._stack += reversed(below)
        return True

    def _is_spread(self, part: Node, role: Role) -> bool:
        """Whether it is a dict that a codec made to hold several values, rather than one of the user's."""
        is_known = id(part) in self._matched_nodes or id(part) in self._consumed
        return type(part) is dict and role is not Role.STEP and not is_known

    def _align_items(self, holder: _Visit, current: Mapping[Any, Any] | None, below: list[_Visit]) -> bool:
        """A container that was never matched is equal only if it has no further items."""
        if current is None and not holder.arrays_only:
            return False
        codec, is_dict = codec_for(type(holder.live)), isinstance(holder.live, dict)
        surplus = self._align(holder, entries(holder.node), current or {}, below, are_attributes=is_dict)
        if holder.subject is not None and not all(
            codec.is_bookkeeping(holder.live, key) for key, *_ in surplus
        ):
            return False
        self._report_state_among(surplus, holder)
        return True

    def _align(
        self,
        holder: _Visit,
        stored: list[tuple[Any, Node]],
        current: Mapping[Any, Any],
        below: list[_Visit],
        *,
        are_attributes: bool,
    ) -> list[tuple[Any, TreePath, Any]]:
        """Pair stored entries with live ones by their keys. Return the live ones that nothing accounts for."""
        live, _, path, subject, is_handed, arrays_only, _ = holder
        codec, keys = codec_for(type(live)), []
        for position, (key, child) in enumerate(stored):
            step = key
            if not is_plain(key):
                below.append(holder._replace(live=ABSENT, node=key, arrays_only=True))
                (key,) = self._matcher.bound.load([key])
                step = position if is_state(key) else key  # A parameter would print all its elements.
            keys.append(key)
            place = (*path, *codec.steps(step))
            value = current.get(key, ABSENT)
            if self._replaced.get(place, ABSENT) is not child and not self._is_just_copied(value, child):
                is_quiet = arrays_only or (
                    are_attributes and (codec.is_bookkeeping(live, key) or codec.comes_to(live, key, child))
                )
                below.append(_Visit(value, child, place, subject, is_handed, is_quiet))
        places = {key: (*path, *codec.steps(key)) for key in (() if arrays_only else current.keys() - keys)}
        return [
            (key, place, current[key])
            for key, place in places.items()
            if self._selects(place) and place not in self._reported and place not in self._above_reported
        ]

    def _is_just_copied(self, live: Any, node: Node) -> bool:
        """Spares the visit of a tensor that was filled, and has nothing but its elements. Most are such."""
        if id(node := follow(node)) not in self._copied or (id(node), id(live)) not in self._matches:
            return False
        if (
            not isinstance(node, Tagged)
            or not node.array
            or node.content()
            or getattr(live, "__dict__", None)
        ):
            return False
        self._judged.add(id(node))
        return True

    def _report_state_among(self, surplus: list[tuple[Any, TreePath, Any]], holder: _Visit) -> None:
        """Report the live tensors, and objects with state, that no node stands for."""
        for key, place, value in surplus:
            is_exempt = codec_for(type(holder.live)).is_bookkeeping(holder.live, key)
            if not is_exempt and self._has_unmatched_state(value):
                self._found[place if holder.subject is None else holder.subject] = None

    def _feeds_an_operation(self, node: Tagged) -> bool:
        fields = [part for _, _, part in node.content()]
        parts = [*fields, *(item for part in fields for _, item in entries(part))]
        return any(id(follow(each)) in self._consumed for each in parts)

    def _adds_nothing(self, restated: Node, visit: _Visit) -> bool:
        """Spares a second call of `state_dict`, which is slow for a large model and starts a loader."""
        if visit.subject is not None or is_plain(restated):
            return False
        items = (id(follow(each)) for _, each in entries(restated))
        return id(follow(restated)) in self._consumed or self._consumed.issuperset(items)

    def _given(self, node: Tagged) -> Any:
        """Return the value that an operation got for the node, which spares reading it again."""
        key = id(self._views.get(view_of(node), node))
        if key not in self._consumed:
            return ABSENT
        return self._matcher.stored.built.get(key, self._matcher.bound.built.get(key, ABSENT))

    def _is_same_class(self, live: Any, node: Node) -> bool:
        if live is ABSENT:
            return False
        if base := container_base(node):  # A list is as good as a tuple.
            if isinstance(live, deque) and has_field(node, "maxlen") and live.maxlen != node["maxlen"]:
                return False
            return isinstance(live, Mapping) == (base == "dict") and isinstance(live, Set) == (base in _SETS)
        if not isinstance(node, Tagged) or (name := node.class_name) is None:
            return True
        return self._matcher.means(name, codec_for(type(live)).stored_class(live))

    def _is_equal(self, live: Any, node: Tagged) -> bool:
        """Load the node by itself and compare. No class is imported just to find that it is another."""
        matcher = self._matcher
        if node.kind is Kind.CODE:
            if "class" not in node:
                return callable(live)
            return importable_name(live) == matcher.context.importer.renamed(node["class"])
        if (given := self._given(node)) is not ABSENT:
            return are_equal(live, given)
        if stored := node.array:
            codec, reader = codec_for(type(live)), reader_of(node, matcher.context.packages)
            if not (isinstance(codec, ArrayCodec) and isinstance(reader, ArrayCodec)):
                return False
            if list(getattr(live, "shape", stored.shape)) != stored.shape:
                return False
            wanted = Wanted(None, stored, reader, box=codec.box_of(live))
            ((_, loaded),) = unpack([wanted], matcher.context.checkpoint)
            return are_equal(live, loaded)
        is_paired = (id(node), id(live)) in self._matches and node.tag == codec_for(type(live)).tag
        if not ((is_paired and "class" not in node) or self._is_same_class(live, node)):
            return False
        matcher.supply(live, deeply=True)
        return are_equal(live, TreeDecoder(matcher.context, device="cpu").load([node])[0])
