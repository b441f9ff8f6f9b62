"""Matching named or numbered entries: which differences are mismatches, and which are just changed data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from recordable.codecs.python.state import attributes_of, can_hold, is_attributes, set_attributes, set_state
from recordable.engine.codec import Matcher
from recordable.engine.live import entries_of, is_array, is_trained
from recordable.engine.plan import Entries, Keep, Replace, Update, Value
from recordable.engine.report import Findings, Replacement
from recordable.format.nodes import container_base, entries, has_tag
from recordable.format.records import Node, Tagged
from recordable.format.scan import scan
from recordable.paths import TreePath


def match_entries(
    live: Mapping[Any, Any],
    saved: Mapping[Any, Node],
    path: TreePath,
    matcher: Matcher,
    *,
    by_name: bool,
    in_place: bool = False,
) -> Entries:
    """Return the entries that the container ends up with, in their order.

    Data comes and goes as a job runs, so it is added and removed. Modules and the like do not, nor does
    anything that is matched `by_name`: those are reported.
    """
    values: dict[Any, Value] = {}
    added = []
    for key, node in saved.items():
        place = (*path, key)
        if key in live:
            values[key] = matcher.match(live[key], node, place, in_place=in_place)
        elif not matcher.selects(place):
            continue
        elif by_name:
            matcher.unexpected(place)
        else:
            values[key] = Replace(node, place)
            added.append(key)
    if added:
        matcher.defer(_drop_unless_paired, values, {key: saved[key] for key in added}, path, matcher)
    for key, value in live.items():
        place = (*path, key)
        if key in saved:
            continue
        if matcher.selects(place):
            holds_state = matcher.holds.state if isinstance(key, str) else matcher.holds.stateful
            if not by_name and not holds_state(value):
                if matcher.holds.trained(value):
                    matcher.different(place)
                continue
            matcher.missing(place)
        values[key] = Keep(value)
    return Entries(values)


def _drop_unless_paired(
    values: dict[Any, Value], added: Mapping[Any, Node], path: TreePath, matcher: Matcher
) -> None:
    """A module is added to a container only if the target has that module elsewhere."""
    for key, node in added.items():
        if matcher.holds_state(node):
            del values[key]
            matcher.unexpected((*path, key))


def match_other_kind(array: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """Data may have been `None` when it was saved, and a scalar may have been a number. Else it is a mismatch."""
    is_number = type(node) in (bool, int, float) or has_tag(node, "int", "float", "complex", "numpy.scalar")
    is_ordinary = node is None or (is_number and not array.ndim)
    is_data = is_ordinary and not (matcher.in_place or is_trained(array))
    return (matcher.replace if is_data else matcher.wrong_kind)(array, node, path)


def is_keyed_by_ids(node: Node) -> bool:
    """Whether it is like `{id(parameter): average}`, whose keys mean nothing in another process.

    Such keys are recognized by their values, which are those of addresses on Linux.
    """
    if type(node) is dict or container_base(node) != "dict":  # A JSON object's keys are strings.
        return False
    keys = [key for key, _ in entries(node)]
    are_ids = all(type(key) is int and 1 << 46 <= key < 1 << 48 and not key % 16 for key in keys)
    return bool(keys and are_ids and scan([node]).arrays)


def check_positions(items: Entries, path: TreePath, matcher: Matcher) -> None:
    """An item that is left out of a sequence must not make those after it move up."""
    if holes := [index for index in range(len(items.values)) if index not in items.values]:
        matcher.mismatch(None, (*path, holes[0]), "left out, which would move the items after it")


def match_state(
    live: object,
    state: Any,
    node: Tagged,
    path: TreePath,
    matcher: Matcher,
    *,
    by_name: bool = False,
    into: Value | None = None,
) -> None:
    """Match what `encode_state` stored. `state` is the same thing, taken from the live object.

    The state goes `into` the live object, or into the one that takes its place.
    """
    target = into or live
    if "state" not in node and (state is None or is_attributes(state)):
        current, saved = dict(state or {}), dict(node.get("attributes", {}))
        for name in [name for name in saved if not can_hold(live, name)]:
            del saved[name]
            if matcher.selects((*path, name)):
                matcher.unexpected((*path, name))
        attributes = match_entries(current, saved, path, matcher, by_name=by_name)
        unsaved = [name for name in current if name not in attributes.values]
        kept = {name: current[name] for name in match_unsaved(live, unsaved, path, matcher)}
        matcher.add(Update(path, target, _set_attributes, (attributes, kept, path, matcher)))
    elif (whole := node.get("state", node.get("attributes"))) is not None:
        matcher.add(Update(path, target, set_state, (matcher.match(state, whole, path),)))


def match_subclass_attributes(
    live: object, current: Mapping[str, Any], saved: Mapping[str, Node], path: TreePath, matcher: Matcher
) -> None:
    """Match the attributes of a tensor or an array, whose own `__setstate__` is not for those."""
    values: dict[str, Value] = {}
    for name, node in saved.items():
        place = (*path, name)
        values[name] = matcher.match(current[name], node, place) if name in current else Replace(node, place)
    match_unsaved(live, [name for name in current if name not in saved], path, matcher)
    if values:
        matcher.add(Update(path, live, set_attributes, (Entries(values),)))


def match_unsaved(live: object, unsaved: Iterable[str], path: TreePath, matcher: Matcher) -> list[str]:
    """Deal with the attributes that only the live object has, and return those that it keeps.

    One is removed if the class has a default or a cached property behind it. Its code may need the others,
    such as a tensor's `scale`, or a `mean` that happens to hide the method.
    """
    kept = []
    for name in unsaved:
        has_default = name in getattr(live, "__dict__", ()) and hasattr(type(live), name)
        if has_default and (callable(vars(live)[name]) or not callable(getattr(type(live), name))):
            matcher.add(Update(path, live, _remove, (name,)))
        else:
            matcher.different((*path, name))
            kept.append(name)
    return kept


def _remove(obj: object, name: str) -> None:
    vars(obj).pop(name, None)


def _set_attributes(
    obj: object, attributes: dict[str, Any], kept: dict[str, Any], path: TreePath, matcher: Matcher
) -> Findings:
    """A `__setstate__` is written for a new object, and may clear or rebuild what `__getstate__` leaves out."""
    found, before = Findings(), attributes_of(obj) if hasattr(type(obj), "__setstate__") else {}
    if attributes or kept:
        set_state(obj, attributes | kept)
    for name in before.keys() - attributes.keys():
        if (new := attributes_of(obj).get(name)) is (old := before[name]):
            continue
        if new is not None and matcher.holds_by_now(old).weights(old):
            found.replaced.append(Replacement((*path, name), old, new))
        elif new is None and _is_collaborator(name, old, matcher):
            set_attributes(obj, {name: old})
            found.different.append((*path, name))
    return found


def _is_collaborator(name: str, value: object, matcher: Matcher) -> bool:
    """Such as the environment inside a wrapper. A private attribute or an array is more likely a cache."""
    is_data = is_array(value) or entries_of(value) is not None
    return not (name.startswith("_") or is_data) and matcher.holds_by_now(value).state(value)
