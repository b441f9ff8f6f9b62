"""A resolved `ConfigTree` as JSON, since pyhocon's own round trip is slow and changes values.

A JSON object is a tree, unless it has the form `{"$": tag, "value": ...}`. The outermost tree is a
pyhocon root and the others are not; one that differs says `"$": "tree"` or `"$": "root"` beside its
keys. A user's key that is all dollar signs is written with one more.
"""

from __future__ import annotations

import codecs
import json
import math
import re
import sys
from collections import OrderedDict
from datetime import timezone
from typing import Any

from pyhocon import ConfigList, ConfigSubstitution, ConfigTree, ConfigValues

from recordable.errors import CorruptError, UnsupportedError
from recordable.format import strict_json
from recordable.format.strict_json import MAX_DEPTH
from recordable.hocon.scalars import SCALARS

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "config_list": ConfigList}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}
_TAGS = {cls: tag for tag, cls in (_SEQUENCES | _MAPPINGS).items()} | {s.cls: t for t, s in SCALARS.items()}

_INT_LIMIT = 10**sys.int_info.default_max_str_digits
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would join it into one character.


def dump_tree(tree: ConfigTree) -> bytes:
    """Write `tree` as strict JSON. A value that would not come back exactly is an `UnsupportedError`."""
    text = json.dumps(_encode_tree(tree, ()), indent=2, ensure_ascii=False, allow_nan=False)
    return f"{text}\n".encode(errors="backslashreplace")  # Gives a lone surrogate its JSON escape.


def load_tree(data: bytes) -> ConfigTree:
    """Read what `dump_tree` wrote. Anything else is a `CorruptError`."""
    try:
        tree = _decode(strict_json.loads(data.removeprefix(codecs.BOM_UTF8)), 0)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise CorruptError(
            f"The stored config is malformed: {error}.", remedy="Use another copy of it."
        ) from error
    if not isinstance(tree, ConfigTree):
        raise CorruptError("The stored config is not a tree of keys.", remedy="Use another copy of it.")
    return tree


def fill_tree(live: ConfigTree, saved: ConfigTree) -> None:
    """Make `live` equal `saved`, keeping its nested containers. It takes over the values that it lacked."""
    _fill(live, saved, set())


def _items(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    # `ConfigTree.items` reads each key as a path, which fails on odd keys, and hands out copies of lists.
    return list(OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else mapping.items())


def set_root(tree: ConfigTree, root: bool) -> None:
    tree.root = root
    if root:  # pyhocon looks up every key of a root here when it resolves substitutions.
        tree.history = {key: [value] for key, value in _items(tree)}


def _unsupported(path: tuple[object, ...], problem: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot store the config key {'/'.join(map(str, path))!r}: {problem}.")


def _encode_tree(tree: ConfigTree, path: tuple[object, ...]) -> dict[str, Any]:
    node: dict[str, Any] = {}
    if bool(tree.root) != (not path):
        node["$"] = "root" if tree.root else "tree"
    for key, value in _items(tree):
        if not isinstance(key, str) or _SURROGATE_PAIR.search(key):
            raise _unsupported((*path, key), "the keys of a tree must be valid text. Rename it")
        node[f"${key}" if set(key) == {"$"} else key] = _encode(value, (*path, key))
    return node


def _encode(value: Any, path: tuple[object, ...]) -> Any:
    cls = type(value)
    if len(path) > MAX_DEPTH:
        raise _unsupported(path, f"it is more than {MAX_DEPTH} levels deep. Does the config contain itself?")
    if cls is str and _SURROGATE_PAIR.search(value):
        raise _unsupported(path, "its text has a surrogate pair. Use the character that it stands for")
    if cls is int and abs(value) >= _INT_LIMIT:
        raise _unsupported(path, "its number is too long for JSON. Put it in a string")
    if value is None or cls in (str, int, bool) or (cls is float and math.isfinite(value)):
        return value
    if cls is ConfigTree:
        return _encode_tree(value, path)
    if cls is list:
        return [_encode(item, (*path, index)) for index, item in enumerate(value)]
    if cls in (ConfigValues, ConfigSubstitution):
        raise _unsupported(path, "it has an unresolved substitution. Resolve the config first")
    if cls not in _TAGS:
        raise _unsupported(
            path,
            f"its value is a {cls.__module__}.{cls.__qualname__}. "
            "Convert it to a plain value, or save it beside the config",
        )
    return {"$": _TAGS[cls], "value": _encode_tagged(_TAGS[cls], value, path)}


def _encode_tagged(tag: str, value: Any, path: tuple[object, ...]) -> Any:
    if tag in _MAPPINGS:
        return [[_encode(key, (*path, key)), _encode(item, (*path, key))] for key, item in value.items()]
    if tag in _SEQUENCES:
        items = _encode(list(value), path)
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items  # The same each run.
    if not isinstance(getattr(value, "tzinfo", None), timezone | None):
        raise _unsupported(path, "its time zone has rules that would be lost. Convert it to UTC")
    return SCALARS[tag].encode(value)


def _decode(node: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is more than {MAX_DEPTH} levels deep")
    if isinstance(node, list):
        return [_decode(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    tag = node.pop("$", "tree" if depth else "root")
    if tag not in ("tree", "root"):
        return _decode_tagged(tag, node, depth)
    tree = ConfigTree()
    for key, value in node.items():
        tree[key[1:] if set(key) == {"$"} else key] = _decode(value, depth + 1)
    set_root(tree, tag == "root")
    return tree


def _decode_tagged(tag: str, node: dict[str, Any], depth: int) -> Any:
    if list(node) == ["value"]:
        value = node["value"]
        if tag in SCALARS and type(value) is SCALARS[tag].form:
            return SCALARS[tag].decode(value)
        if tag in _SEQUENCES and isinstance(value, list):
            return _SEQUENCES[tag](_decode(value, depth))
        if tag in _MAPPINGS and isinstance(value, list) and all(isinstance(pair, list) for pair in value):
            return _MAPPINGS[tag](_decode(pair, depth) for pair in value)
    raise ValueError(f"the value tagged {tag!r:.40} has no known form")


def _fill(live: Any, saved: Any, filled: set[int]) -> Any:
    """Return `live` with the contents of `saved`, or `saved` itself if `live` cannot hold them."""
    kinds = (ConfigTree, OrderedDict, dict, list, set)
    kind = next((kind for kind in kinds if isinstance(live, kind)), None)
    # A container that `live` holds under two keys can take the contents of only one of them.
    if kind is not next((kind for kind in kinds if isinstance(saved, kind)), ...) or id(live) in filled:
        return saved
    filled.add(id(live))
    if kind is list:
        kept = [_fill(old, new, filled) for old, new in zip(live, saved, strict=False)]
        live[:] = kept + saved[len(kept) :]
    elif kind is set:
        live &= saved
        live |= saved
    else:
        old, new = dict(_items(live)), _items(saved)
        live.clear()
        for key, value in new:
            live[key] = _fill(old.get(key), value, filled)
    if kind is ConfigTree:
        set_root(live, saved.root)
    return live
