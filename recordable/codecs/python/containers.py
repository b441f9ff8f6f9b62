"""Lists, tuples, dicts and sets, and their subclasses."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.entries import holds_state, plan_entries, saved_entries
from recordable.codecs.python.state import decode_state, encode_state, get_state, is_attributes, set_state
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, restore_state_dict
from recordable.engine.codec import Apply, Codec, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.paths import TreePath

_BASES = (OrderedDict, dict, list, deque, set, frozenset, tuple)
_SIMPLE = (str, int, float, bool, type(None))


def base_of(cls: type) -> Any:
    """The built-in class that holds the items. Its methods are used, since a subclass's may need state."""
    return next(base for base in _BASES if issubclass(cls, base))


def _stored_base(node: Node) -> str | None:
    if tag_of(node) is None:
        return type(node).__name__
    return str(node.get("base", node["$"]))


def restore_container(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    base = base_of(type(live))
    family = {OrderedDict: "dict", deque: "list", tuple: "list", frozenset: "set"}.get(base, base.__name__)
    stored = {"deque": "list", "tuple": "list", "frozenset": "set"}.get(kind := str(_stored_base(node)), kind)
    if family != stored or (family != "dict" and kind != base.__name__ and not holds_state(live)):
        return (restorer.wrong_kind if holds_state(live) else restorer.by_convention)(live, node, path)
    if base is frozenset or (base is tuple and not _needs_filling(live, path, restorer)):
        return restorer.by_convention(live, node, path)
    if base is not tuple:
        restorer.pair(live, node)
    items = node if tag_of(node) in (None, "dict") else node["items"]
    fill = (_plan_dict if family == "dict" else _plan_sequence)(live, items, path, restorer)
    if base is tuple or tag_of(node) is None or not ("attributes" in node and is_attributes(get_state(live))):
        return fill
    attributes = plan_entries(get_state(live), node["attributes"], path, restorer, by_name=False)

    def apply() -> Any:
        set_state(live, {name: step() for name, step in attributes.items()})
        return fill()

    return apply


def _needs_filling(live: tuple[Any, ...], path: TreePath, restorer: Restorer) -> bool:
    return any(type(item) not in _SIMPLE for item in live) or restorer.selection.reaches_into(path)


def _plan_dict(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    base = base_of(type(live))
    by_name = not path and bool(live)
    steps = plan_entries(
        dict(base.items(live)), saved_entries(node, restorer), path, restorer, by_name=by_name
    )

    def apply() -> Any:
        values = {key: step() for key, step in steps.items()}
        base.clear(live)
        for key, value in values.items():
            base.__setitem__(live, key, value)
        return live

    return apply


def _plan_sequence(live: Any, nodes: list[Node], path: TreePath, restorer: Restorer) -> Apply:
    base = base_of(type(live))
    if base is tuple and path in restorer.fixed:
        restorer.fixed.update((*path, index) for index in range(len(live)))
    current = {} if base is set else dict(enumerate(base.__iter__(live)))
    by_name = base is tuple and (path in restorer.fixed or hasattr(live, "_fields"))
    steps = plan_entries(current, dict(enumerate(nodes)), path, restorer, by_name=by_name)

    def apply() -> Any:
        values = [step() for step in steps.values()]
        if base is tuple:
            is_same = len(values) == len(live) and all(a is b for a, b in zip(values, live, strict=True))
            return live if is_same else _new_immutable(type(live), values)
        base.clear(live)
        (set.update if base is set else base.extend)(live, values)
        return live

    return apply


def _new_immutable(cls: Any, items: list[Any]) -> Any:
    try:
        return base_of(cls).__new__(cls, items)
    except TypeError:  # A subclass written in C, such as the result of `torch.max`.
        return cls(items)


class _Builtin(Codec):
    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        return restore_container(live, node, path, restorer)


@codec
class ListCodec(_Builtin):
    """Its node is a JSON array, which is tagged only when something else refers to it."""

    tag = "list"
    types = (list,)

    def encode(self, obj: list[Any], node: Any, encoder: Encoder) -> None:
        node += encoder.encode_items(obj)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        items = decoder.remember(node, [])
        items += [decoder.decode(item) for item in node["items"]]
        return items


@codec
class DictCodec(_Builtin):
    """Its node is a JSON object, which is tagged only when its keys need it."""

    tag = "dict"
    types = (dict,)

    def encode(self, obj: dict[Any, Any], node: Tagged, encoder: Encoder) -> None:
        del node["$"]
        node.update(encoder.encode_dict(obj))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        entries = decoder.remember(node, {})
        entries.update(decoder.decode_pairs(node))
        return entries


@codec
class TupleCodec(_Builtin):
    tag = "tuple"
    types = (tuple,)

    def encode(self, obj: tuple[Any, ...], node: Tagged, encoder: Encoder) -> None:
        if all(type(item) in _SIMPLE for item in obj):  # Constants are shared by chance, not by design.
            del encoder.seen[id(obj)]
        node["items"] = encoder.encode_items(obj)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return tuple([decoder.decode(item) for item in node["items"]])


@codec
class CollectionCodec(StatefulCodec):
    """Sets, deques, and the subclasses of all the containers. No constructor is called."""

    tag = "collection"
    types: tuple[type, ...] = _BASES
    takes_subclasses = True

    def encode_structure(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        base = base_of(type(obj))
        node["base"] = "dict" if base is OrderedDict else base.__name__
        node["class"] = encoder.name(type(obj))
        if issubclass(base, dict):
            node["items"] = encoder.encode_dict(dict(base.items(obj)))
        elif base is tuple and (fields := getattr(type(obj), "_fields", None)):
            node["fields"] = list(fields)
            node["items"] = list(map(encoder.encode, obj, fields))
        elif base in (set, frozenset):
            is_sortable = len({type(item) for item in obj}) == 1 and type(next(iter(obj))) in (str, int)
            with encoder.scope(allows_gaps=False):
                node["items"] = encoder.encode_items(sorted(obj) if is_sortable else obj)
        else:
            node["items"] = encoder.encode_items(base.__iter__(obj))
        if isinstance(obj, defaultdict):
            node["default_factory"] = encoder.encode(obj.default_factory, "default_factory")
        if base is deque:
            node["maxlen"] = obj.maxlen
        if type(obj).__dictoffset__ and vars(obj) is obj:
            node["items_are_attributes"] = True
        else:
            encode_state(get_state(obj), node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"])
        base = base_of(cls)
        if base in (tuple, frozenset):
            items = [decoder.decode(item) for item in node["items"]]
            if "fields" in node and list(cls._fields) != node["fields"]:  # The class has changed since.
                return cls(**dict(zip(node["fields"], items, strict=True)))
            if id(node) in decoder.built:
                return decoder.built[id(node)]
            obj = decoder.remember(node, _new_immutable(cls, items))
        else:
            obj = decoder.remember(node, base.__new__(cls))
            self._fill(obj, base, node, decoder)
        decode_state(obj, node, decoder)
        return obj

    def _fill(self, obj: Any, base: Any, node: Tagged, decoder: Decoder) -> None:
        if isinstance(obj, defaultdict):
            obj.default_factory = decoder.decode(node.get("default_factory"))
        if node.get("items_are_attributes"):
            object.__setattr__(obj, "__dict__", obj)
        if base is deque:
            deque.__init__(obj, (), node.get("maxlen"))
        if issubclass(base, dict):
            for key, value in decoder.decode_pairs(node["items"]):
                base.__setitem__(obj, key, value)
        else:
            (set.update if base is set else base.extend)(
                obj, [decoder.decode(item) for item in node["items"]]
            )

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        return (restore_state_dict if can_load_state(live) else restore_container)(live, node, path, restorer)
