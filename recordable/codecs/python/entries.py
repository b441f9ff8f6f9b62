"""Matching named or numbered entries: which differences are mismatches, and which are just changed data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from recordable.codecs.python.state import can_hold, is_attributes, set_state
from recordable.engine.codec import Matcher
from recordable.engine.live import holds_state, reachable
from recordable.engine.plan import Entries, Keep, Replace, Update, Value
from recordable.format.records import Node, Tagged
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
            if matcher.holds_state(node):
                matcher.defer(_drop_unless_paired, values, node, place, matcher)
    for key, value in live.items():
        place = (*path, key)
        if key in saved:
            continue
        if matcher.selects(place):
            if not by_name and not holds_state(value, counts_arrays=isinstance(key, str)):
                if any(map(_is_trained, reachable(value))):
                    matcher.different(place)
                continue
            matcher.missing(place)
        values[key] = Keep(value)
    return Entries(values)


def _is_trained(value: Any) -> bool:
    return hasattr(type(value), "is_leaf") and value.is_leaf is True and value.requires_grad


def _drop_unless_paired(values: dict[Any, Value], node: Node, path: TreePath, matcher: Matcher) -> None:
    """A module is added to a container only if the target has that module elsewhere."""
    if matcher.holds_state(node):
        del values[path[-1]]
        matcher.unexpected(path)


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
        # Behind these the class has a default, or a cached property. The rest its code may have come to need.
        own = getattr(live, "__dict__", ())
        stale = [name for name in unsaved if name in own and hasattr(type(live), name)]
        kept = {name: current[name] for name in unsaved if name not in stale}
        for name in kept:
            matcher.different((*path, name))
        matcher.add(Update(path, target, _set_attributes, (attributes, kept, stale)))
    elif (whole := node.get("state", node.get("attributes"))) is not None:
        matcher.add(Update(path, target, set_state, (matcher.match(state, whole, path),)))


def _set_attributes(
    obj: object, attributes: dict[str, Any], kept: dict[str, Any], stale: Iterable[str]
) -> None:
    for name in stale:
        del vars(obj)[name]
    if attributes or kept:
        set_state(obj, attributes | kept)
