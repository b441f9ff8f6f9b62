"""Environments that `EzPickle` reduces to the arguments of their constructor, which leaves out all their state."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from recordable.codecs.python.state import attributes_of, set_attributes
from recordable.codecs.python.stateful import can_load_state
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Matcher, Unstorable
from recordable.engine.plan import Value
from recordable.engine.registry import codec_for
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged, follow
from recordable.integrations._simulators import SimulatorCodec
from recordable.integrations.gymnasium import private
from recordable.integrations.gymnasium.attributes import (
    AttributesCodec,
    has_own_state_methods,
    is_for_drawing,
    none,
)
from recordable.names import importable_name
from recordable.paths import TreePath, show


class EzPickleCodec(AttributesCodec):
    """Stores all the attributes, or else only the constructor's arguments, since a partial state is inconsistent.

    `EzPickle` is a second base class, so this codec gets all environments, and passes the others to its parent.
    """

    def local(self, obj: object) -> dict[str, Callable[[Any], object]]:
        if not _is_ez(obj):
            return super().local(obj)
        made = (name for name, value in attributes_of(obj).items() if _is_remade(name, value))
        return super().local(obj) | dict.fromkeys(made, none)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if not _is_ez(obj):
            return super().encode_structure(obj, node, encoder)
        try:
            with encoder.undone_on_failure(), encoder.scope(allows_gaps=False, splits_records=False):
                _refuse_connections(obj)
                super().encode_structure(obj, node, encoder)
        except Unstorable as failure:
            self.encode_class(type(obj), node, encoder)
            with encoder.scope(allows_code_gaps=True):
                node["attributes"] = encoder.encode_fields(obj.__getstate__())
            if not can_load_state(obj):
                encoder.context.cautions.append(
                    f"only the constructor's arguments of {show(encoder.path)} are stored, not its state "
                    f"({show(failure.path or encoder.path)}: {failure})"
                )

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        saved = node.get("attributes", {})
        if not (_is_ez(obj) and saved.keys() >= set(private.ARGUMENTS)):
            return super().fill(obj, node, decoder)
        private.construct(obj, decoder.decode_fields({name: saved[name] for name in private.ARGUMENTS}))
        if _has_only_arguments(node):
            message = f"The state of {node['class']} was not stored, so it is as its constructor makes it."
            decoder.context.warn_once(node["class"], message)
        made = attributes_of(obj)
        kept = [name for name in saved if _refill(made.get(name), follow(saved[name]), decoder)]
        kept += [name for name, each in made.items() if is_for_drawing(each)]
        rest = decoder.decode_fields({name: saved[name] for name in saved if name not in kept})
        set_attributes(obj, {name: each for name, each in rest.items() if not _is_view(made.get(name), each)})

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if _is_ez(live) and _has_only_arguments(node) and not can_load_state(live):
            return matcher.pass_over(live, node, path)
        return super().match(live, node, path, matcher)


def _is_ez(obj: object) -> bool:
    return isinstance(obj, EzPickle) and not has_own_state_methods(obj)


def _has_only_arguments(node: Node) -> bool:
    return has_tag(node, "object") and node.get("attributes", {}).keys() == set(private.ARGUMENTS)


def _is_remade(name: str, value: object) -> bool:
    """Whether the constructor makes it again, and it has no state."""
    return name == private.RENDERER or (inspect.isfunction(value) and not importable_name(value))


def _refuse_connections(obj: object) -> None:
    """The end of a pipe looks like a plain object, but its number means nothing in another process."""
    for name, value in attributes_of(obj).items():
        if hasattr(type(value), "fileno"):
            raise Unstorable(f"its {name} is an open file or connection")


def _refill(made: object, node: Node, decoder: Decoder) -> bool:
    """Fill a simulator that the constructor has made, and may have handed on. Return whether it is one."""
    codec = codec_for(type(made))
    if not (isinstance(codec, SimulatorCodec) and isinstance(node, Tagged)):
        return False
    if decoder.remember(node, made) is not made:  # Something else has been given another one already.
        return False
    if not codec.fits(made, loaded := decoder.decode(node.with_fields())):
        raise ValueError("its constructor now makes a model of other sizes")
    codec.refill(made, loaded)
    return True


def _is_view(made: object, loaded: Any) -> bool:
    """Whether it shows the memory of such a simulator, which has the stored values by now."""
    owner = made
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(made, np.ndarray) and owner is not None and np.array_equal(made, loaded)
