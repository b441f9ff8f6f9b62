"""Lists, tuples, dicts and sets, and their subclasses."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.entries import keep_positions, plan_entries, plan_state, saved_entries
from recordable.codecs.python.state import decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, restore_state_dict
from recordable.engine.codec import Apply, Codec, Folder, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.live import holds_state, positions
from recordable.engine.restorer import Restorer, keep
from recordable.paths import TreePath

_BASES = (OrderedDict, dict, list, deque, set, frozenset, tuple)
_SIMPLE = (str, int, float, bool, type(None))
_MANY_ITEMS = 1000


def base_of(cls: type) -> Any:
    """The built-in class that holds the items. Its methods are used, since a subclass's may need state."""
    return next(base for base in _BASES if issubclass(cls, base))


def _stored_base(node: Node) -> str:
    return type(node).__name__ if tag_of(node) is None else str(node.get("base", node["$"]))


def restore_container(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    """A container of the stored kind is filled. Any other is replaced, unless it holds weights."""
    base, kind = base_of(type(live)), _stored_base(node)
    is_same_kind = kind == ("dict" if base is OrderedDict else base.__name__)
    if is_same_kind and base is tuple:
        is_same_kind = restorer.source.importer.means(node.get("class", "tuple"), type(live))
    if not is_same_kind and (holds_state(live) or path in restorer.fixed):
        if kind not in ("list", "tuple", "deque") or base not in (list, tuple, deque):
            return restorer.wrong_kind(live, node, path)
    elif not is_same_kind or base is frozenset:
        return restorer.by_convention(live, node, path)
    if base is tuple:
        return _plan_tuple(live, node, path, restorer)

    restorer.pair(live, node)
    if issubclass(base, dict):
        _plan_dict(live, node if tag_of(node) in (None, "dict") else node["items"], path, restorer)
    else:
        _plan_sequence(live, node, path, restorer)
    is_subclass = type(live) not in _BASES  # A built-in container takes just the items.
    if is_subclass and tag_of(node) is not None and ("attributes" in node or "state" in node):
        plan_state(live, get_state(live), node, path, restorer)
    return keep(live)


def _items(node: Node) -> Any:
    return node if isinstance(node, list) else node["items"]


def _plan_dict(live: Any, node: Node, path: TreePath, restorer: Restorer) -> None:
    base = base_of(type(live))
    current = dict(base.items(live))

    def plan() -> None:
        saved = saved_entries(node, restorer)
        steps = plan_entries(current, saved, path, restorer, by_name=not path and bool(current))
        restorer.in_place(live, lambda: _refill(live, [(key, step()) for key, step in steps.items()]))

    if any(isinstance(key, dict) for key, _ in restorer.records.children(node)):
        restorer.supply_all(list(current))
        restorer.postpone(plan)  # Its keys may be parameters, or anything else in the target.
    else:
        plan()


def _plan_sequence(live: Any, node: Node, path: TreePath, restorer: Restorer) -> None:
    base = base_of(type(live))
    if base is set:
        restorer.supply_all(live)
    current = {} if base is set else dict(enumerate(base.__iter__(live)))
    by_name = not path and holds_state(list(current.values()))
    steps = plan_entries(current, dict(enumerate(_items(node))), path, restorer, by_name=by_name)
    keep_positions(steps, path, restorer)

    def change() -> None:
        items = [step() for step in steps.values()]
        if base is deque:  # A shorter limit would drop items.
            deque.__init__(live, (), node.get("maxlen") if isinstance(node, dict) else None)
        _refill(live, items)

    restorer.in_place(live, change)


def _plan_tuple(live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    """What it holds is filled, and the tuple itself is replaced only if one of its items is."""
    current = dict(zip(positions(live), live, strict=True))
    is_named = hasattr(type(live), "_fields")
    names = (
        node["fields"] if is_named and "fields" in node else [*current, *range(len(live), len(_items(node)))]
    )
    if is_fixed := path in restorer.fixed:
        restorer.fixed.update((*path, key) for key in current)
    saved = dict(zip(names, _items(node), strict=False))
    steps = plan_entries(current, saved, path, restorer, by_name=is_fixed or is_named)
    if not is_named:
        keep_positions(steps, path, restorer)

    def apply() -> Any:
        items = [steps[key]() for key in (current if is_named else steps)]
        if len(items) == len(live) and all(new is old for new, old in zip(items, live, strict=True)):
            return live
        new = _new_immutable(type(live), items)
        if type(live).__dictoffset__:
            vars(new).update(vars(live))
        return new

    if isinstance(node, dict) and "attributes" in node:
        plan_state(live, get_state(live), node, path, restorer)
    return apply


def _refill(container: Any, items: list[Any]) -> None:
    base = base_of(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


def _new_immutable(cls: Any, items: list[Any]) -> Any:
    try:
        return base_of(cls).__new__(cls, items)
    except TypeError:  # A subclass written in C, such as the result of `torch.max`.
        return cls(items)


def _folder_by_size(container: Any) -> Folder:
    is_large = type(container) in (dict, OrderedDict, list) and len(container) >= _MANY_ITEMS
    return Folder.AS_TOP_ENTRY if is_large else Folder.NEVER


class _Builtin(Codec):
    def folder(self, obj: Any) -> Folder:
        return _folder_by_size(obj)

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

    def folder(self, obj: Any) -> Folder:
        return _folder_by_size(obj) if type(obj) is OrderedDict else super().folder(obj)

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
            _refill(obj, decoder.decode_pairs(node["items"]))
        else:
            _refill(obj, [decoder.decode(item) for item in node["items"]])

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        return (restore_state_dict if can_load_state(live) else restore_container)(live, node, path, restorer)
