"""Any other object, rebuilt structurally: its class, `__new__`, then its state."""

from __future__ import annotations

import copyreg
import dataclasses
import inspect
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.entries import plan_state
from recordable.codecs.python.state import (
    decode_state,
    encode_state,
    merged_slots,
)
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, restore_state_dict
from recordable.engine.codec import Apply, Unstorable, codec, has_state_dict
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.live import holds_state
from recordable.engine.restorer import Restorer, keep
from recordable.errors import UntrustedError
from recordable.names import full_classname, importable_name, module_name, package_of
from recordable.paths import TreePath
from recordable.trust.origins import is_own_code


def _has_own_recipe(cls: Any) -> bool:
    return cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__


def _recipe(obj: Any) -> Any:
    """What `__reduce_ex__` gives: a name, or a callable, its arguments, the state and any items."""
    cls: Any = type(obj)
    try:
        recipe = cls.__reduce_ex__(obj, 4)
    except Exception as error:
        raise Unstorable(f"it is a {full_classname(cls)}, which has no state that can be read") from error
    return recipe if isinstance(recipe, str) else (*recipe, None)


@codec
class ObjectCodec(StatefulCodec):
    """Follows the recipe that `copy` would, as long as it calls nothing but the object's own class."""

    tag = "object"
    types: tuple[type, ...] = (object,)
    takes_subclasses = True

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        cls: Any = type(obj)
        recipe = _recipe(obj)
        if isinstance(recipe, str):
            if (name := importable_name(obj)) is None:
                raise Unstorable(f"it is a {full_classname(cls)} that cannot be imported by its name")
            node.update({"$": "global", "class": encoder.name(obj, name)})
            return
        make, arguments, state, *items = recipe
        is_new = make is getattr(copyreg, "__newobj__", None) and arguments[0] is cls
        if not (is_new or make is cls) or any(each is not None for each in items):
            raise Unstorable(f"it is a {full_classname(cls)}, which only pickle knows how to rebuild")
        node["class"] = encoder.name(cls)
        # A hole in the middle of another library's object is of no use: there the whole object is the gap.
        keeps_gaps = has_state_dict(obj) or is_own_code(package_of(module_name(cls)))
        with encoder.scope(allows_gaps=None if keeps_gaps else False):
            with encoder.ingredients_of(obj):
                if not is_new:
                    node["call"] = encoder.encode_items(arguments)
                elif arguments[1:]:
                    node["new"] = encoder.encode_items(arguments[1:])
            encode_state(self.stored_state(obj, state), node, encoder)

    def stored_state(self, obj: Any, state: Any) -> Any:
        return merged_slots(obj, state)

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
        if not self._can_fill(live, node):
            is_precious = holds_state(live, counts_arrays=False)
            return (restorer.wrong_kind if is_precious else restorer.by_convention)(live, node, path)
        if not restorer.source.importer.means(node["class"], type(live)):
            if not holds_state(live) and path not in restorer.fixed:
                return restorer.by_convention(live, node, path)
            restorer.different(path)
        restorer.pair(live, node)
        state = self.stored_state(live, _recipe(live)[2])
        plan_state(live, state, node, path, restorer, by_name=dataclasses.is_dataclass(live))
        return keep(live)

    def _can_fill(self, live: Any, node: Node) -> bool:
        """Not what is built from arguments, nor what is hashed by its value, unless it is a dataclass."""
        if live is None or tag_of(node) != self.tag or node.get("call") or "new" in node:
            return False
        hashing: object = type(live).__hash__
        if hashing not in (None, object.__hash__) and not dataclasses.is_dataclass(live):
            return holds_state(live, counts_arrays=False)
        try:
            recipe = _recipe(live)
        except Unstorable:
            return False
        return not isinstance(recipe, str) and all(each is type(live) for each in recipe[1])


def _add_new_fields(obj: Any) -> None:
    """A dataclass that has gained a field since gets its default."""
    if dataclasses.is_dataclass(obj):
        for field in dataclasses.fields(obj):
            if _has_attribute(obj, field.name):
                continue
            if field.default_factory is not dataclasses.MISSING:
                object.__setattr__(obj, field.name, field.default_factory())
            elif field.default is not dataclasses.MISSING:
                object.__setattr__(obj, field.name, field.default)


def _has_attribute(obj: Any, name: str) -> bool:
    """Without calling the class's own look-up, which may not expect a half-built object."""
    found = inspect.getattr_static(obj, name, dataclasses.MISSING)
    if inspect.ismemberdescriptor(found):
        try:
            found.__get__(obj)
        except AttributeError:
            return False
    return found is not dataclasses.MISSING
