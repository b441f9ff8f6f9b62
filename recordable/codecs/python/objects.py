"""Any other object, rebuilt structurally: its class, `__new__`, then its state."""

from __future__ import annotations

import copyreg
import dataclasses
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.entries import holds_state, plan_entries
from recordable.codecs.python.state import (
    decode_state,
    encode_state,
    get_state,
    is_attributes,
    merged_slots,
    set_state,
)
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, restore_state_dict
from recordable.engine.codec import Apply, Unstorable, codec, has_state_dict
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.errors import UntrustedError
from recordable.names import full_classname, importable_name, module_name, package_of
from recordable.paths import TreePath
from recordable.trust.origins import is_own_code


def _has_own_recipe(cls: Any) -> bool:
    return cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__


@codec
class ObjectCodec(StatefulCodec):
    """Follows the recipe that `copy` would, as long as it calls nothing but the object's own class."""

    tag = "object"
    types: tuple[type, ...] = (object,)
    takes_subclasses = True

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        cls: Any = type(obj)
        try:
            recipe = cls.__reduce_ex__(obj, 4)
        except Exception as error:
            raise Unstorable(f"it is a {full_classname(cls)}, which has no state that can be read") from error
        if isinstance(recipe, str):
            if (name := importable_name(obj)) is None:
                raise Unstorable(f"it is a {full_classname(cls)} that cannot be imported by its name")
            node.update({"$": "global", "class": encoder.name(obj, name)})
            return
        make, arguments, state, *items = [*recipe, None]
        is_new = make is getattr(copyreg, "__newobj__", None) and arguments[0] is cls
        if not (is_new or make is cls) or any(each is not None for each in items):
            raise Unstorable(f"it is a {full_classname(cls)}, which only pickle knows how to rebuild")
        node["class"] = encoder.name(cls)
        # A hole in the middle of another library's object is of no use: there the whole object is the gap.
        keeps_gaps = has_state_dict(obj) or is_own_code(package_of(module_name(cls)))
        with encoder.scope(allows_gaps=None if keeps_gaps else False):
            if not is_new:
                node["call"] = encoder.encode_items(arguments)
            elif arguments[1:]:
                node["new"] = encoder.encode_items(arguments[1:])
            encode_state(merged_slots(obj, state), node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"])
        if ("call" in node and not _has_own_recipe(cls)) or (
            "new" in node and not hasattr(cls, "__getnewargs__")
        ):
            raise UntrustedError(
                f"{node['$in'].path} passes arguments to {node['class']}, which takes none here."
            )
        arguments = [decoder.decode(each) for each in node.get("call") or node.get("new") or []]
        obj = decoder.remember(node, cls(*arguments) if "call" in node else cls.__new__(cls, *arguments))
        decode_state(obj, node, decoder)
        _add_new_fields(obj)
        return obj

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if can_load_state(live):
            return restore_state_dict(live, node, path, restorer)
        is_dataclass = dataclasses.is_dataclass(live)
        hashing: object = type(live).__hash__
        is_value = hashing not in (None, object.__hash__) and not is_dataclass
        if live is None or is_value or tag_of(node) != self.tag or node.get("call") or "new" in node:
            is_precious = holds_state(getattr(live, "__dict__", None))
            return (restorer.wrong_kind if is_precious else restorer.by_convention)(live, node, path)
        state = get_state(live)
        state = {} if state is None else state
        if not restorer.source.importer.means(node["class"], type(live)):
            if not holds_state(state) and path not in restorer.fixed:
                return restorer.by_convention(live, node, path)
            restorer.different(path)
        restorer.pair(live, node)
        if "state" in node or not is_attributes(state):
            saved = restorer.plan(state, node.get("state", node.get("attributes")), path)
            return lambda: _with_state(live, saved(), ())
        steps = plan_entries(state, node.get("attributes", {}), path, restorer, by_name=is_dataclass)
        dropped = state.keys() - steps.keys()
        return lambda: _with_state(live, {name: step() for name, step in steps.items()}, dropped)


def _with_state(live: object, state: Any, dropped: Any) -> object:
    for name in dropped:
        getattr(live, "__dict__", {}).pop(name, None)
    set_state(live, state)
    return live


def _add_new_fields(obj: Any) -> None:
    """A dataclass that has gained a field since gets its default."""
    if dataclasses.is_dataclass(obj):
        for field in dataclasses.fields(obj):
            if not hasattr(obj, field.name) and field.default_factory is not dataclasses.MISSING:
                object.__setattr__(obj, field.name, field.default_factory())
