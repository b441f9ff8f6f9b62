"""Lists, tuples, dicts and sets, and their subclasses."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

from recordable.codecs.python.entries import check_positions, is_keyed_by_ids, match_entries, match_state
from recordable.codecs.python.state import decode_state, encode_state, get_state
from recordable.codecs.python.stateful import StatefulCodec, can_load_state, match_state_dict
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.live import PLAIN, entries_of, holds_state, holds_weights, positions
from recordable.engine.plan import Assemble, Keep, Stage, Turn, Update, Value
from recordable.engine.registry import codec
from recordable.format.records import (
    Node,
    Tagged,
    container_base,
    entries,
    follow,
    has_tag,
    is_plain,
    is_tensor,
    items_of,
    walk,
)
from recordable.paths import TreePath

_BASES = (OrderedDict, dict, list, deque, set, frozenset, tuple)
_MANY_ITEMS = 1000


def base_of(cls: type) -> Any:
    """The built-in class that holds the items. Its methods are used, since a subclass's may need state."""
    return next(base for base in _BASES if issubclass(cls, base))


def match_container(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """A container of the stored kind is filled. Any other is replaced, unless it holds weights."""
    base, kind = base_of(type(live)), container_base(node)
    is_same_kind = kind == ("dict" if base is OrderedDict else base.__name__)
    if is_same_kind and base is tuple:
        is_same_kind = matcher.means(_field(node, "class") or "tuple", type(live))
    if node is None and not holds_weights(live):  # Such as a hidden state that had just been reset.
        return matcher.replace(live, node, path)
    if not is_same_kind and (holds_state(live) or matcher.in_place):
        if kind not in ("list", "tuple", "deque") or base not in (list, tuple, deque):
            return matcher.wrong_kind(live, node, path)
    elif not is_same_kind or base is frozenset:
        return matcher.replace(live, node, path)

    if base is tuple:
        value = _match_tuple(live, node, path, matcher)
    else:
        matcher.pair(live, node, path)
        value = Keep(live)
        if not issubclass(base, dict):
            _match_sequence(live, node, path, matcher)
        elif all(is_plain(key) for key, _ in entries(node)):
            _match_dict(live, node, path, matcher)
        else:  # Its keys may be parameters, or anything else in the target.
            matcher.supply(list(base.keys(live)), deeply=True)
            stage = (
                Stage.TENSOR_KEYS if all(is_tensor(follow(key)) for key, _ in entries(node)) else Stage.KEYS
            )
            matcher.defer(_match_dict, live, node, path, matcher, stage=stage)
    is_subclass = type(live) not in _BASES  # A built-in container takes just the items.
    if is_subclass and isinstance(node, Tagged) and ("attributes" in node or "state" in node):
        match_state(live, get_state(live), node, path, matcher, into=value)
    return value


def _field(node: Node, name: str) -> Any:
    return node.get(name) if isinstance(node, Tagged) else None


def _match_dict(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    current = dict(base_of(type(live)).items(live))
    saved = matcher.entries(node)
    if is_keyed_by_ids(node) and saved.keys() != current.keys():
        matcher.different(path)
    values = match_entries(current, saved, path, matcher, by_name=not path and bool(current))
    for turn in _turns([key for key, _ in entries(node)]):
        matcher.add(Update(path, live, _refill_dict, (values,), turn))


def _turns(keys: list[Node]) -> list[Turn]:
    """A frozen dataclass among the keys may be filled later, which changes its hash. So insert them again."""
    may_change = any(has_tag(follow(each), "object") for each in walk(keys))
    return [Turn.FILL, Turn.COMPLETE] if may_change else [Turn.FILL]


def _match_sequence(live: Any, node: Node, path: TreePath, matcher: Matcher) -> None:
    base = base_of(type(live))
    if base is set:
        matcher.supply(live, deeply=True)
    current = {} if base is set else dict(enumerate(base.__iter__(live)))
    by_name = not path and holds_state(list(current.values()))
    saved = {index: item for index, (_, item) in enumerate(entries(node))}
    values = match_entries(current, saved, path, matcher, by_name=by_name)
    matcher.defer(check_positions, values, path, matcher)
    for turn in _turns(list(saved.values()) if base is set else []):
        matcher.add(Update(path, live, _refill_sequence, (values, _field(node, "maxlen")), turn))


def _match_tuple(live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """What it holds is filled, and the tuple itself is replaced only if one of its items is."""
    current, items = dict(zip(positions(live), live, strict=True)), items_of(node)
    is_named, in_place = hasattr(type(live), "_fields"), matcher.in_place
    names = (is_named and _field(node, "fields")) or [*current, *range(len(live), len(items))]
    saved = dict(zip(names, items, strict=False))
    values = match_entries(current, saved, path, matcher, by_name=in_place or is_named, in_place=in_place)
    if not is_named:
        matcher.defer(check_positions, values, path, matcher)
    return Assemble(_tuple_of, (live, values))


def _tuple_of(live: Any, values: dict[Any, Any]) -> Any:
    items = [values[key] for key in getattr(type(live), "_fields", values)]
    if len(items) == len(live) and all(new is old for new, old in zip(items, live, strict=True)):
        return live
    new = new_immutable(type(live), items)
    if type(live).__dictoffset__:
        vars(new).update(vars(live))
    return new


def _refill_dict(container: Any, values: dict[Any, Any]) -> None:
    refill(container, list(values.items()))


def _refill_sequence(container: Any, values: dict[int, Any], maxlen: int | None) -> None:
    if isinstance(container, deque):  # A shorter limit would drop items.
        deque.__init__(container, (), maxlen)
    refill(container, list(values.values()))


def refill(container: Any, items: list[Any]) -> None:
    base = base_of(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


def new_immutable(cls: Any, items: list[Any]) -> Any:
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

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return match_container(live, node, path, matcher)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return entries_of(live) or {}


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
        if all(type(item) in PLAIN for item in obj):  # Constants are shared by chance, not by design.
            encoder.forget(obj)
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
            items = [decoder.decode(item) for item in node["items"]]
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
            refill(obj, [decoder.decode(item) for item in node["items"]])

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return (match_state_dict if can_load_state(live) else match_container)(live, node, path, matcher)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return {} if isinstance(live, set | frozenset) else entries_of(live) or {}

    def live_part(self, live: Any, name: str) -> Any:
        if name in ("attributes", "state"):
            return {} if getattr(live, "__dict__", None) is live else get_state(live) or {}
        return getattr(live, name, ABSENT) if name == "default_factory" else super().live_part(live, name)
