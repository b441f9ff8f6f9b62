"""Restoring a list, tuple, dict or set, or a subclass of one, in place."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

from recordable.codecs.python.entries import check_positions, is_keyed_by_ids, match_entries, match_state
from recordable.codecs.python.state import get_state
from recordable.engine.codec import Matcher
from recordable.engine.live import positions
from recordable.engine.plan import Assemble, Build, Keep, Refill, Stage, Turn, Update, Value
from recordable.format.nodes import (
    are_plain,
    bare_container,
    container_base,
    entries,
    has_tag,
    is_tensor,
    items_of,
    walk,
)
from recordable.format.records import Node, Tagged, follow
from recordable.paths import TreePath

BASES = (OrderedDict, dict, list, deque, set, frozenset, tuple)
_MANY_TO_MATCH = 100


def base_of(cls: type) -> Any:
    """The built-in class that holds the items. Its methods are used, since a subclass's may need state."""
    return cls if cls in BASES else next(base for base in BASES if issubclass(cls, base))


def match_container(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """A container of the stored kind is filled. Any other is replaced, unless it holds weights."""
    base, kind = base_of(type(live)), container_base(node)
    is_same_kind = kind == ("dict" if base is OrderedDict else base.__name__)
    if is_same_kind and base is tuple:
        is_same_kind = matcher.means(_field(node, "class") or "tuple", type(live))
    if node is None and not matcher.holds.weights(live):  # Such as a hidden state that had just been reset.
        return matcher.replace(live, node, path)
    if not is_same_kind and (matcher.holds.state(live) or matcher.in_place):
        if kind not in ("list", "tuple", "deque") or base not in (list, tuple, deque):
            return matcher.wrong_kind(live, node, path)
    elif not is_same_kind or base is frozenset:
        return matcher.replace(live, node, path)

    if base is tuple:
        value = _match_tuple(live, node, path, matcher)
    else:
        matcher.pair(live, node, path)
        value = Keep(live)
        if not _refill_at_once(live, node, path, matcher):
            (_match_mapping if issubclass(base, dict) else _match_sequence)(live, node, path, matcher)
    is_subclass = type(live) not in BASES  # A built-in container takes just the items.
    if is_subclass and isinstance(node, Tagged) and ("attributes" in node or "state" in node):
        match_state(live, get_state(live), node, path, matcher, into=value)
    return value


def _field(node: Node, name: str) -> Any:
    return node.get(name) if isinstance(node, Tagged) else None


def _refill_at_once(live: Any, node: Node, path: TreePath, matcher: Matcher) -> bool:
    """Spare a long container the matching of each item, if none of its own could be filled or has to stay."""
    items, base = bare_container(node), base_of(type(live))
    if not isinstance(items, list | dict) or len(items) < _MANY_TO_MATCH:
        return False
    is_dict, is_empty = issubclass(base, dict), not base.__len__(live)
    is_by_name = is_dict and not (path or is_empty)
    own = base.values(live) if is_dict else base.__iter__(live)
    if is_by_name or not (matcher.selects_all_below(path) and are_plain(own)):
        return False
    new: Any = items
    if not are_plain(items.values() if isinstance(items, dict) else items):
        new = Build(items.copy())  # The node itself stands for the live container by now.
        if base is set or not is_empty or _may_hold_state(new.node, matcher):
            return False
    matcher.add(Refill(path, live, refill_from, (new, _field(node, "maxlen")), node=node))
    return True


def _may_hold_state(items: Node, matcher: Matcher) -> bool:
    """A long container is often a record by itself, which knows the answer without visiting each item."""
    first = next(walk(items), None)
    return first is not None and not first.record.is_just_data and matcher.holds_state(items)


def _match_mapping(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    keys = [key for key, _ in entries(node)]
    if are_plain(keys):
        _match_dict(live, node, path, matcher)
    else:  # They may be parameters, or anything else in the target.
        matcher.supply(list(base_of(type(live)).keys(live)), deeply=True)
        stage = Stage.TENSOR_KEYS if all(is_tensor(follow(key)) for key in keys) else Stage.KEYS
        matcher.defer(_match_dict, live, node, path, matcher, stage=stage)


def _match_dict(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    current = dict(base_of(type(live)).items(live))
    saved = matcher.entries(node)
    if is_keyed_by_ids(node) and saved.keys() != current.keys():
        matcher.different(path)
    values = match_entries(current, saved, path, matcher, by_name=not path and bool(current))
    for turn in _turns([key for key, _ in entries(node)]):
        matcher.add(Update(path, live, refill_from, (values,), turn))


def _turns(keys: list[Node]) -> list[Turn]:
    """A frozen dataclass among the keys may be filled later, which changes its hash. So insert them again."""
    may_change = not are_plain(keys) and any(has_tag(follow(each), "object") for each in walk(keys))
    return [Turn.FILL, Turn.COMPLETE] if may_change else [Turn.FILL]


def _match_sequence(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    base = base_of(type(live))
    if base is set:
        matcher.supply(live, deeply=True)
    current = {} if base is set else dict(enumerate(base.__iter__(live)))
    by_name = not path and any(map(matcher.holds.state, current.values()))
    saved = {index: item for index, (_, item) in enumerate(entries(node))}
    values = match_entries(current, saved, path, matcher, by_name=by_name)
    matcher.defer(check_positions, values, path, matcher)
    for turn in _turns(list(saved.values()) if base is set else []):
        matcher.add(Update(path, live, _refill_sequence, (values, _field(node, "maxlen")), turn))


def _match_tuple(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """What it holds is filled, and the tuple itself is replaced only if one of its items is."""
    current, items = dict(zip(positions(live), live, strict=True)), items_of(node)
    is_named, in_place = hasattr(type(live), "_fields"), matcher.in_place
    names = (is_named and _field(node, "fields")) or [*current, *range(len(live), len(items))]
    saved = dict(zip(names, items, strict=False))
    values = match_entries(current, saved, path, matcher, by_name=in_place or is_named, in_place=in_place)
    if not is_named:
        matcher.defer(check_positions, values, path, matcher)
    return Assemble(_tuple_of, (live, values))


def _tuple_of(live: Any, values: dict[Any, Any]) -> Any:
    items = [values[key] for key in getattr(type(live), "_fields", values)]
    if len(items) == len(live) and all(new is old for new, old in zip(items, live, strict=True)):
        return live
    new = new_immutable(type(live), items)
    if type(live).__dictoffset__:
        vars(new).update(vars(live))
    return new


def _refill_sequence(container: Any, values: dict[int, Any], maxlen: int | None) -> None:
    refill_from(container, values.values(), maxlen)


def refill_from(container: Any, items: Any, maxlen: int | None = None) -> None:
    if isinstance(container, deque):  # A shorter limit would drop items.
        deque.__init__(container, (), maxlen)
    refill(container, items.items() if isinstance(container, dict) else items)


def refill(container: Any, items: Iterable[Any]) -> None:
    """A dict takes pairs, whose keys are hashed anew."""
    base = base_of(type(container))
    base.clear(container)
    if base is OrderedDict:  # Its `update` would call a subclass's methods.
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (base.update if base in (dict, set) else base.extend)(container, items)


def new_immutable(cls: Any, items: list[Any]) -> Any:
    try:
        return base_of(cls).__new__(cls, items)
    except TypeError:  # A subclass written in C, such as the result of `torch.max`.
        return cls(items)
