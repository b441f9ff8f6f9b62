"""Objects of reinforcement learning, stored by their attributes.

They were written to be sent to a new process, not to be continued: they hold files and closures, hide state
from `__getstate__`, and bind an attribute to an array of another dtype or shape as they run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import VectorEnv

from recordable.codecs.numpy.dtypes import describe
from recordable.codecs.python.entries import match_entries, match_unsaved
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Decoder, Encoder, Matcher
from recordable.engine.live import children_of, is_array, is_trained, reachable
from recordable.engine.plan import Update
from recordable.format.nodes import has_kind, has_tag
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.integrations.gymnasium import sealed
from recordable.names import module_name, package_of
from recordable.paths import TreePath

_LIBRARIES = ("gymnasium", "stable_baselines3")


@dataclass(frozen=True)
class Traits:
    """What is special about the attributes of a class, and of its subclasses."""

    local: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    """Attributes that belong to the process, each with a function that `load` calls. `restore` keeps them."""
    volatile: tuple[str, ...] = ()
    """Attributes that change their type or shape as the object runs. `restore` replaces rather than fills them."""
    hidden: tuple[str, ...] = ()
    """Attributes that `__getstate__` omits, as release 1.0 did. Where absent, they are treated as local."""


TRAITS: dict[type, Traits] = {}


def none(obj: object) -> None:
    return None


def unset(obj: object) -> object:
    return ABSENT


class AttributesCodec(ObjectCodec):
    """Writes `object` nodes. It looks past the libraries' own `__getstate__`, but follows a subclass's."""

    is_training_state = True
    also_matches = (sealed.TAG,)

    def __init__(self, *types: type) -> None:
        self.types = types

    def local(self, obj: object) -> dict[str, Callable[[Any], object]]:
        return {name: make for each in _traits(obj) for name, make in each.local.items()}

    def encode_class(self, cls: type, node: Fields, encoder: Encoder) -> None:
        if not sealed.encode_class(cls, node, encoder):
            super().encode_class(cls, node, encoder)

    def stored_state(self, obj: Any, state: Any) -> Any:
        if has_own_state_methods(obj):
            return super().stored_state(obj, state)
        local = self.local(obj)
        return {
            name: None if is_for_drawing(value) else value
            for name, value in attributes_of(obj).items()
            if name not in local
        }

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        if has_own_state_methods(obj):
            return super().fill(obj, node, decoder)
        local, saved = self.local(obj), node.get("attributes", {})
        if node.tag == sealed.TAG:  # It loads without `trusted=`, so it must not say where logs go.
            saved = {name: child for name, child in saved.items() if name not in local}
        set_attributes(obj, decoder.decode_fields(saved))
        for name, make in (dict.fromkeys(_hidden(obj), none) | local).items():
            if name not in saved and (value := make(obj)) is not ABSENT:
                set_attributes(obj, {name: value})

    def match_state(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        matcher.resizable |= _resizable(live)
        if has_own_state_methods(live) or "state" in node:
            return super().match_state(live, node, path, matcher)
        own, stored, kept = attributes_of(live), node.get("attributes", {}), self.kept(live)
        saved = {
            name: child
            for name, child in stored.items()
            if name not in kept and (name in own or not has_kind(child, Kind.GAP))
        }
        rebound = (name for name in saved if name in own and self.is_rebound(own[name], follow(saved[name])))
        passed_over = {*kept, *rebound, *_volatile(live), *(_hidden(live) - stored.keys())}
        current = {name: value for name, value in own.items() if name not in passed_over}
        values = match_entries(current, saved, path, matcher, by_name=False)
        match_unsaved(live, [name for name in current if name not in values.values], path, matcher)
        matcher.add(Update(path, live, set_attributes, (values,)))

    def kept(self, live: Any) -> set[str]:
        """The attributes that a restore leaves as they are."""
        drawing = (name for name, each in attributes_of(live).items() if is_for_drawing(each))
        return {*self.local(live), *drawing}

    def is_rebound(self, live: object, node: Node) -> bool:
        """Whether an array has become something that cannot be copied into it, such as a wider dtype or a tuple.

        A different size, as from another number of environments, is a mismatch, except for `_resizable` arrays.
        """
        if type(live) is not np.ndarray or has_kind(node, Kind.GAP):
            return False
        if not has_tag(node, "numpy.array", "numpy.objects"):
            return True
        is_alike = node["shape"] == list(live.shape) and node["dtype"] == describe(live.dtype)
        return not is_alike and math.prod(node["shape"]) == live.size

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return name in self.local(live)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        volatile = _volatile(live)
        return {name: value for name, value in super().settings(live).items() if name not in volatile}


def has_own_state_methods(obj: object) -> bool:
    """Whether a class from outside the two libraries says what the object's state is."""
    hooks = {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}
    return any(hooks & vars(base).keys() for base in type(obj).__mro__ if _is_foreign(base))


def _is_foreign(cls: type) -> bool:
    return package_of(module_name(cls)) not in ("builtins", *_LIBRARIES)


def _resizable(obj: object) -> set[int]:
    """Return the ids of the arrays that a user's environment may grow, as a snake does its body.

    Those in the libraries' own objects, such as the bounds of a space, have the shapes that the settings give them.
    """
    if not (isinstance(obj, Env | VectorEnv) and _is_foreign(type(obj))):
        return set()
    parts = list(reachable(obj))
    holders = (each for each in parts if package_of(module_name(type(each))) in _LIBRARIES)
    fixed = {id(each) for holder in holders for each in children_of(holder).values()}
    return {id(each) for each in parts if is_array(each) and not is_trained(each)} - fixed


def _traits(obj: object) -> list[Traits]:
    return [TRAITS[base] for base in reversed(type(obj).__mro__) if base in TRAITS]


def _volatile(obj: object) -> set[str]:
    return {name for each in _traits(obj) for name in each.volatile}


def _hidden(obj: object) -> set[str]:
    return {name for each in _traits(obj) for name in each.hidden}


def is_for_drawing(value: Any) -> bool:
    """A window, a clock or a list or dict of sprites, which `render` makes when it finds `None`."""
    if type(value) in (list, dict):
        value = next(iter(value.values() if type(value) is dict else value), None)
    return package_of(module_name(type(value))) == "pygame"
