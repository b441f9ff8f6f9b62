"""Restoring named or numbered entries: which differences are mismatches, and which are just changed data."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.state import can_hold, is_attributes, set_state
from recordable.engine.codec import Apply
from recordable.engine.live import holds_state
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
        elif by_name:
            restorer.unexpected(place)
        elif _is_stateful(node, restorer):
            # This holds its position until it is known whether the target has it elsewhere.
            steps[key] = keep(None)
            restorer.after_pairing(functools.partial(_settle, steps, node, place, restorer))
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


def _settle(steps: dict[Any, Apply], node: Node, path: TreePath, restorer: Restorer) -> None:
    if _is_stateful(node, restorer):
        del steps[path[-1]]
        restorer.unexpected(path)
    else:
        steps[path[-1]] = restorer.later(node)


def keep_positions(steps: Mapping[Any, Apply], path: TreePath, restorer: Restorer) -> None:
    """An item that is left out of a sequence must not make those after it move up."""

    def check() -> None:
        if holes := [index for index in range(len(steps)) if index not in steps]:
            restorer.mismatch(None, (*path, holes[0]), "left out, which would move the items after it")

    restorer.after_pairing(check)


def _is_stateful(node: Node, restorer: Restorer) -> bool:
    if tag_of(node) == "ref":  # Something restored elsewhere can simply be referred to again.
        return False
    return isinstance(node, dict | list) and restorer.source.survey([node], restorer.bound.built).holds_state


def plan_state(
    live: object, state: Any, node: Tagged, path: TreePath, restorer: Restorer, *, by_name: bool = False
) -> None:
    """Restore what `encode_state` stored. `state` is the same thing, taken from the live object."""
    if "state" not in node and (state is None or is_attributes(state)):
        current, saved = dict(state or {}), dict(node.get("attributes", {}))
        for name in [name for name in saved if not can_hold(live, name)]:
            del saved[name]
            if restorer.selection.includes((*path, name)):
                restorer.unexpected((*path, name))
        steps = plan_entries(current, saved, path, restorer, by_name=by_name)
        unsaved = [name for name in current if name not in steps]
        # Behind these the class has a default, or a cached property. The rest its code may have come to need.
        shadowing = [
            name for name in unsaved if name in getattr(live, "__dict__", ()) and hasattr(type(live), name)
        ]
        for name in unsaved:
            if name not in shadowing:
                steps[name] = keep(current[name])
                restorer.different((*path, name))

        def change() -> None:
            for name in shadowing:
                del vars(live)[name]
            if steps:
                set_state(live, {name: step() for name, step in steps.items()})

        restorer.in_place(live, change)
    elif (whole := node.get("state", node.get("attributes"))) is not None:
        # This state is a value of its own, so even at the root it can be replaced.
        was_fixed = path in restorer.fixed
        restorer.fixed.discard(path)
        step = restorer.plan(state, whole, path)
        restorer.fixed.update([path] if was_fixed else [])
        restorer.in_place(live, lambda: set_state(live, step()))
