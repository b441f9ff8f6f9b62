"""Lists, tuples, dicts and sets, and their subclasses."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

from recordable.codecs.python.container_match import BASES, base_of, match_container, new_immutable, refill
from recordable.codecs.python.state import decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, match_state_dict
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.live import entries_of
from recordable.engine.plan import Value
from recordable.engine.registry import codec
from recordable.format.nodes import are_plain
from recordable.format.packing import MANY_ITEMS
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath


def _folder_by_size(container: Any) -> Folder:
    is_large = type(container) in (dict, OrderedDict, list, deque) and len(container) >= MANY_ITEMS
    return Folder.AS_TOP_ENTRY if is_large else Folder.NEVER


def _settings_in(container: Any) -> Mapping[Any, Any]:
    is_data = base_of(type(container)).__len__(container) >= MANY_ITEMS
    return {} if is_data else entries_of(container) or {}


class _Builtin(Codec):
    def folder(self, obj: Any) -> Folder:
        return _folder_by_size(obj)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return match_container(live, node, path, matcher)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return _settings_in(live)


@codec
class ListCodec(_Builtin):
    """Its node is a JSON array, which is tagged only to carry an id, or in the place of a reference ahead."""

    tag = "list"
    types = (list,)

    def encode(self, obj: list[Any], node: Any, encoder: Encoder) -> None:
        items = node if isinstance(node, list) else node.setdefault("items", [])
        items += encoder.encode_items(obj)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        items = decoder.remember(node, [])
        items += decoder.decode_items(node["items"])
        return items


@codec
class DictCodec(_Builtin):
    """Its node is a JSON object, which is tagged only when its keys need it."""

    tag = "dict"
    types = (dict,)

    def encode(self, obj: dict[Any, Any], node: Fields, encoder: Encoder) -> None:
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

    def encode(self, obj: tuple[Any, ...], node: Fields, encoder: Encoder) -> None:
        # Constants are shared by chance, not by design.
        if are_plain(obj) and not encoder.is_stored_once(obj):
            encoder.forget(obj)
        node["items"] = encoder.encode_items(obj)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return tuple(decoder.decode_items(node["items"]))


@codec
class CollectionCodec(StatefulCodec):
    """Sets, deques, and the subclasses of all the containers. No constructor is called."""

    tag = "collection"
    types: tuple[type, ...] = BASES
    takes_subclasses = True

    def folder(self, obj: Any) -> Folder:
        return _folder_by_size(obj) if type(obj) in (OrderedDict, deque) else super().folder(obj)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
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
            items = decoder.decode_items(node["items"])
            if "fields" in node and list(cls._fields) != node["fields"]:  # The class has changed since.
                return cls(**dict(zip(node["fields"], items, strict=True)))
            if (obj := decoder.remember(node, new := new_immutable(cls, items))) is not new:
                return obj  # It is in a cycle, which has built it meanwhile.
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
            refill(obj, decoder.decode_pairs(node["items"]))
        else:
            refill(obj, decoder.decode_items(node["items"]))

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return (match_state_dict if can_load_state(live) else match_container)(live, node, path, matcher)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return {} if isinstance(live, set | frozenset) else _settings_in(live)

    def live_part(self, live: Any, name: str) -> Any:
        if name in ("attributes", "state"):
            return {} if getattr(live, "__dict__", None) is live else get_state(live) or {}
        return getattr(live, name, ABSENT) if name == "default_factory" else super().live_part(live, name)
