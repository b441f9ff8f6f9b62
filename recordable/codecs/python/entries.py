"""Restoring named or numbered entries: which differences are mismatches, and which are just changed data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from recordable.checkpoint.records import Node, tag_of
from recordable.checkpoint.strict_json import MAX_DEPTH
from recordable.engine.codec import Apply, has_state_dict
from recordable.engine.restorer import Restorer, keep
from recordable.paths import TreePath


def saved_entries(node: Node, restorer: Restorer) -> dict[Hashable, Node]:
    """The entries of a dict's node, under their real keys."""
    pairs = restorer.records.children(node)
    keys = [key for key, _ in pairs]
    if any(isinstance(key, dict) for key in keys):
        keys = restorer.bound.load(keys)
    return dict(zip(keys, (value for _, value in pairs), strict=True))


def plan_entries(
    live: Mapping[Any, Any], saved: Mapping[Any, Node], path: TreePath, restorer: Restorer, *, by_name: bool
) -> dict[Any, Apply]:
    """Steps for the entries that the container ends up with, in their order.

    Data comes and goes as a job runs, so it is added and removed. Modules and the like do not, nor does
    anything that is matched `by_name`: those are reported.
    """
    steps: dict[Any, Apply] = {}
    for key, node in saved.items():
        place = (*path, key)
        if key in live:
            steps[key] = restorer.plan(live[key], node, place)
        elif not restorer.selection.includes(place):
            continue
        elif by_name or _is_stateful(node, restorer):
            restorer.unexpected(place)
        else:
            steps[key] = restorer.later(node)
    for key, value in live.items():
        place = (*path, key)
        if key in saved:
            continue
        if restorer.selection.includes(place):
            if not by_name and not holds_state(value, counts_arrays=isinstance(key, str)):
                continue
            restorer.missing(place)
        steps[key] = keep(value)
    return steps


def _is_stateful(node: Node, restorer: Restorer) -> bool:
    if tag_of(node) == "ref":  # Something restored elsewhere can simply be referred to again.
        return False
    return isinstance(node, dict | list) and restorer.source.survey([node]).holds_state


def holds_state(value: object, *, counts_arrays: bool = True, seen: set[int] | None = None) -> bool:
    """Whether dropping a live value would drop weights."""
    seen = set() if seen is None else seen
    if id(value) in seen or len(seen) > MAX_DEPTH:
        return False
    if has_state_dict(value) or (counts_arrays and bool(getattr(value, "shape", ()))):
        return True
    if not isinstance(value, Mapping | list | tuple):
        return False
    seen.add(id(value))
    items = value.values() if isinstance(value, Mapping) else value
    return any(holds_state(item, counts_arrays=counts_arrays, seen=seen) for item in items)
