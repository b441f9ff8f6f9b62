"""Any other object, rebuilt structurally: its class, `__new__`, then its state."""

from __future__ import annotations

import copyreg
import dataclasses
import inspect
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from recordable.codecs.python.entries import match_state
from recordable.codecs.python.external import note_external_files
from recordable.codecs.python.hidden import look_for_hidden_generators
from recordable.codecs.python.identity import says_who, spare_identity, warn_if_anothers
from recordable.codecs.python.state import (
    attributes_of,
    blank,
    decode_state,
    encode_state,
    merged_slots,
    native_base,
)
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, match_state_dict
from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import Decoder, Encoder, Matcher, Unstorable, has_state_dict
from recordable.engine.live import chooses_state, has_own_recipe
from recordable.engine.plan import Keep, Value
from recordable.engine.registry import codec, codec_by_type, codec_for
from recordable.errors import UntrustedError, raise_if_out_of_memory
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.format.tags import Kind
from recordable.names import (
    full_classname,
    importable_name,
    inherits,
    module_name,
    package_of,
    stored_package_of,
)
from recordable.paths import TreePath
from recordable.trust.origins import is_own_code

_NEW, _NEW_WITH_KEYWORDS = vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"]


class _Traits(NamedTuple):
    is_ours: bool
    has_own_state: bool
    is_dataset: bool
    is_connection: bool


def _traits(cls: Any) -> _Traits:
    return _Traits(
        is_ours=bool(stored_package_of(cls) or is_own_code(package_of(module_name(cls)))),
        has_own_state=chooses_state(cls),
        is_dataset=issubclass(cls, getattr(sys.modules.get("torch.utils.data"), "Dataset", ())),
        is_connection=inherits(cls, "multiprocessing", "_ConnectionBase"),
    )


def _recipe(obj: Any) -> Any:
    """What `__reduce_ex__` gives: a name, or a callable, its arguments, the state and any items."""
    cls: Any = type(obj)
    try:
        recipe = cls.__reduce_ex__(obj, 4)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise Unstorable(f"it is a {full_classname(cls)}, which has no state that can be read") from error
    if isinstance(recipe, str):
        return recipe
    if recipe[0] is _NEW_WITH_KEYWORDS and _is_just_attributes(cls):
        # Whatever `__new__` made of its keywords is among the attributes.
        return (_NEW, (cls,), *recipe[2:], None)
    return (*recipe, None)


def _is_just_attributes(cls: Any) -> bool:
    return native_base(cls) is object and cls.__getstate__ is object.__getstate__


@codec
class ObjectCodec(StatefulCodec):
    """Follows the recipe that `copy` would, as long as it calls nothing but the object's own class."""

    tag = "object"
    types: tuple[type, ...] = (object,)
    takes_subclasses = True

    also_matches: tuple[str, ...] = ()
    """The other tags that `encode_class` may give a node."""

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        cls: Any = type(obj)
        recipe = _recipe(obj)
        if isinstance(recipe, str):
            if (name := importable_name(obj)) is None:
                raise Unstorable(f"it is a {full_classname(cls)} that cannot be imported by its name")
            encoder.retag(node, "global")["class"] = encoder.name(obj, name)
            return
        make, arguments, state, *items = recipe
        is_new = make is _NEW and arguments[0] is cls
        if not (is_new or make is cls) or items.count(None) < len(items):
            raise Unstorable(f"it is a {full_classname(cls)}, which only pickle knows how to rebuild")
        is_ours, has_own_state, is_dataset, is_connection = encoder.per_class(_traits, cls)
        if is_connection:  # Its state is a file descriptor, which a loaded one would write to, and close.
            replace_node(node, encoder.gap("it is a connection to another process"))
            return
        self.encode_class(cls, node, encoder)
        # A hole in the middle of another library's object is of no use: there the whole object is the gap.
        keeps_gaps = is_ours or has_state_dict(obj)
        with encoder.scope(allows_gaps=None if keeps_gaps else False, allows_code_gaps=True):
            if not is_new or arguments[1:]:
                with encoder.ingredients_of(obj):
                    field, given = ("new", arguments[1:]) if is_new else ("call", arguments)
                    node[field] = encoder.encode_items(given)
            encode_state(stored := self.stored_state(obj, state), node, encoder)
        if has_own_state:
            look_for_hidden_generators(obj, stored, node, encoder)
        # A library's own codec stores what its objects need.
        if (has_own_state or is_dataset) and self.tag == ObjectCodec.tag:
            note_external_files(obj, node, encoder, is_dataset=is_dataset)

    def encode_class(self, cls: type, node: Fields, encoder: Encoder) -> None:
        node["class"] = encoder.name(cls)

    def stored_state(self, obj: Any, state: Any) -> Any:
        return merged_slots(obj, state)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        fields = node.fields
        cls = decoder.importer.resolve_class(fields["class"])
        refuses_call = "call" in fields and not has_own_recipe(cls)
        if refuses_call or ("new" in fields and not hasattr(cls, "__getnewargs__")):
            raise UntrustedError(
                f"{node.record.path} passes arguments to {node['class']}, which takes none here.",
                file=node.record,
                remedy="If the class has changed since, pass `aliases` with one that has its earlier "
                "`__reduce__` or `__getnewargs__`.",
            )
        stored = fields.get("call") or fields.get("new")
        arguments = decoder.decode_items(stored) if stored else ()
        obj = decoder.remember(node, cls(*arguments) if "call" in fields else blank(cls, arguments))
        _filler(cls, self).fill(obj, node, decoder)
        warn_if_anothers(obj, node, decoder)
        return obj

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        """Give a new object its state."""
        decode_state(obj, node, decoder)
        _add_new_fields(obj)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        spare_identity(live, node, matcher)
        if has_tag(node, "gap"):
            return Keep(live)
        if can_load_state(live):
            return match_state_dict(live, node, path, matcher)
        if not (has_tag(node, self.tag, *self.also_matches) and self._can_fill(live, node, matcher)):
            is_precious = matcher.holds.stateful(live)
            return (matcher.wrong_kind if is_precious else matcher.replace)(live, node, path)
        if not matcher.means(node.class_name or "", type(live)):
            if not matcher.holds.state(live) and not matcher.in_place:
                return matcher.replace(live, node, path)
            matcher.different(path)
        matcher.pair(live, node, path)
        self.match_state(live, node, path, matcher)
        return Keep(live)

    def match_state(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        state = self.stored_state(live, _recipe(live)[2])
        match_state(live, state, node, path, matcher, by_name=dataclasses.is_dataclass(live))

    def live_part(self, live: Any, name: str) -> Any:
        if name not in ("attributes", "state", "call", "new"):
            return super().live_part(live, name)
        _, arguments, state, *_ = _recipe(live)
        if name in ("call", "new"):
            return arguments[name == "new" :]
        return self.stored_state(live, state)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return says_who(live, name)

    def _can_fill(self, live: Any, node: Tagged, matcher: Matcher) -> bool:
        """Not what is built from arguments, nor what is hashed by its value, unless it is a dataclass."""
        if live is None or node.get("call") or "new" in node:
            return False
        hashing: object = type(live).__hash__
        if hashing not in (None, object.__hash__) and not dataclasses.is_dataclass(live):
            return matcher.holds.stateful(live)
        try:
            recipe = _recipe(live)
        except Unstorable:
            return False
        return not isinstance(recipe, str) and all(each is type(live) for each in recipe[1])


def _filler(cls: type, reader: ObjectCodec) -> ObjectCodec:
    """A plugin may write `object` nodes in a way of its own, which only it can read back."""
    if (writer := codec_for(cls)) is reader:
        return reader
    if writer.declared.kind is Kind.CUSTOM_SAVE:  # That `save` turned out to be unrelated.
        writer = codec_by_type(cls)
    return writer if isinstance(writer, ObjectCodec) else reader


def _add_new_fields(obj: Any) -> None:
    """A dataclass that has gained a field since gets its default."""
    names = getattr(type(obj), "__dataclass_fields__", None)
    if names and not attributes_of(obj).keys() >= names.keys():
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
