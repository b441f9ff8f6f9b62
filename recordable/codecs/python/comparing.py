"""Compare a live value with a stored one, importing nothing and changing nothing."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from recordable.checkpoint.records import Node, tag_of
from recordable.engine.codec import codec_for, has_state_dict
from recordable.engine.decoder import Decoder
from recordable.engine.live import children_of
from recordable.engine.restorer import Restorer
from recordable.names import importable_name

_DEEPEST = 4
_CONTAINERS = (None, "list", "dict", "tuple", "collection")


def is_same(live: Any, node: Node, restorer: Restorer, depth: int = 0) -> bool:
    """False only for a difference that can be seen. What is restored as another entry is not looked into."""
    node = restorer.records.follow(node)
    tag = tag_of(node)
    if type(node) not in (dict, list):
        return isinstance(live, str | int | float | None) and bool(live == node)
    if depth > _DEEPEST or tag in ("gap", "pickle", "method", "weakref"):
        return True
    if has_state_dict(live) and not isinstance(live, type):
        return id(node) in restorer.bound.built or _has_same_state(live, node, restorer, depth)
    if tag == "global":
        return bool(importable_name(live) == node["class"])
    if tag == "enum":
        return bool(getattr(live, "name", None) == node.get("name", getattr(live, "name", None)))
    if tag is not None and "shape" in node and hasattr(live, "shape"):
        return list(live.shape) == node["shape"] and _is_same_array(live, node, restorer)
    if tag in (*_CONTAINERS, "object", "partial"):
        return _has_same_children(live, node, restorer, depth)
    if "value" in node or tag in ("bytes", "bytearray", "array"):
        return repr(live) == repr(_load(node, restorer, default=live))
    codec = codec_for(type(live))
    if codec.tag == tag:
        return restorer.bound.built.get(id(node)) is live or codec.is_same(live, node, restorer)
    return (
        live is not None and "type" not in node
    )  # Only a `Converter` writes that, always under its own tag.


def _has_same_state(live: Any, node: Node, restorer: Restorer, depth: int) -> bool:
    if tag_of(node) is None or "state_dict" not in node:  # A submodule has none of its own.
        return tag_of(node) is not None
    state, saved = live.state_dict(), restorer.records.follow(node["state_dict"])
    is_plain = isinstance(state, dict) and tag_of(saved) is None
    return is_same(dict(state) if is_plain else state, saved, restorer, depth + 1)


def _has_same_children(live: Any, node: Node, restorer: Restorer, depth: int) -> bool:
    saved = restorer.records.children(node)
    if isinstance(live, set | frozenset):
        return len(live) == len(saved) and all(isinstance(item, dict) or item in live for _, item in saved)
    if tag_of(node) in _CONTAINERS:
        current = children_of(live)
        if not isinstance(live, Collection) or len(current) != len(saved):
            return False
    elif "class" in node and not restorer.source.importer.means(node["class"], type(live)):
        return False
    else:  # Its `__getstate__` may have stored other names than those of its attributes.
        current = {name: getattr(live, name) for name, _ in saved if hasattr(live, name)}
        saved = [(name, child) for name, child in saved if name in current]
    return all(
        isinstance(key, dict) or (key in current and is_same(current[key], child, restorer, depth + 1))
        for key, child in saved
    )


def _is_same_array(live: Any, node: Node, restorer: Restorer) -> bool:
    if "at" not in node or id(node) in restorer.bound.built or getattr(live, "is_meta", False):
        return True
    saved = _load(node, restorer, default=live)
    live = live.cpu() if hasattr(live, "cpu") else live
    try:
        return bool(((live == saved) | ((live != live) & (saved != saved))).all())
    except (TypeError, RuntimeError):
        return False


def _load(node: Node, restorer: Restorer, default: Any) -> Any:
    needs = restorer.source.survey([node])
    if needs.names or needs.gaps or needs.pickles:
        return default
    return Decoder(restorer.source, device="cpu").load([node])[0]
