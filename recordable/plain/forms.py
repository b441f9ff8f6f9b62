"""The plain form of one node. Most tags need no rule here, since theirs follows from their declaration."""

from __future__ import annotations

from recordable.codecs.torch.metadata import without_flags
from recordable.format.nodes import entries, walk
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import SHARDED, TAGS, Kind, Role
from recordable.plain import configs, folders, weights

_VALUES = {
    *("int", "float", "decimal", "complex", "fraction", "str", "bytes", "bytearray", "array"),
    *("range", "slice", "ellipsis", "pattern", "path", "posix_path", "windows_path"),
    *("date", "time", "datetime", "timedelta", "timezone", "zoneinfo"),
    *("numpy.scalar", "numpy.dtype", "torch.constant", "torch.device", "torch.size"),
}
"""Immutable values of Python, NumPy and torch, whose codecs import nothing that a checkpoint names."""

_AS_STORED = {"list", "tuple", "dict", "attachment", "numpy.array", "numpy.objects", "torch.packed"}
_TENSORS = {
    *("torch.tensor", "torch.subclass", *SHARDED, "torch.meta"),
    *("torch.lazy", "torch.sparse", "torch.quantized", "torch.nested"),
}
"""Those that torch can put together alone."""

_COLLECTIONS = ("collections.OrderedDict", "collections.Counter")
"""These stay what they are, since torch keeps state in them. Any other subclass becomes its base."""

_ABOUT_THE_CLASS = {"class", "type", "tie", "parameter", "requires_grad", "attributes"}


def restated(node: Tagged) -> Node:
    """Return a node that is nearer to the plain form, or this one if only its content may not be plain."""
    if node.tag in _AS_STORED or (node.tag in _VALUES and _is_made_of_values(node)):
        return node
    if node.tag in _TENSORS:
        return _tensor(node)
    if configs.is_config(node):
        return configs.values_of(node)
    if node.kind is Kind.MODULE:
        return weights.state_dict_of(node) or _fields(node)
    if node.kind is Kind.CUSTOM_SAVE:
        return weights.saved_by_super(node) or folders.content_of(node)
    if node.kind is Kind.MEMBER:
        return weights.member_of(node) or _fields(node)
    if "state_dict" in node:
        return follow(node["state_dict"])
    if node.kind is Kind.CONTAINER:
        return _container(node)
    if node.kind is Kind.GAP:
        return None
    if node.kind is Kind.CODE:
        return node.class_name or node.tag
    return _other(node)


def _is_made_of_values(node: Tagged) -> bool:
    """A time may have a zone of another library, and a slice may hold anything."""
    return all(each.tag in _VALUES for each in walk(node))


def _tensor(node: Tagged) -> Tagged:
    """Return an ordinary tensor, as a `state_dict` has them. What a subclass kept on it stays, as attributes."""
    dropped = {*_ABOUT_THE_CLASS, "state"}
    fields = {name: each for name, each in node.fields.items() if name not in dropped} | {
        "requires_grad": False
    }
    state = follow(node.get("state", node.get("attributes", {})))
    if attributes := without_flags(state if isinstance(state, dict) else {"state": state}):
        fields["attributes"] = attributes
    return node if fields == node.fields else Tagged(node.tag, fields, node.record, is_checked=True)


def _container(node: Tagged) -> Node:
    base, items = node["base"], node["items"]
    if base == "tuple":
        return Tagged("tuple", {"items": items}, node.record)
    if base in ("dict", "list") and node["class"] not in _COLLECTIONS:
        return follow(items)
    name = node["class"] if base == "dict" else "collections.deque" if base == "deque" else f"builtins.{base}"
    if node.tag == "collection" and node["class"] == name:
        return node
    return Tagged("collection", {"class": name, "base": base, "items": items}, node.record)


def _other(node: Tagged) -> Node:
    if node.kind is Kind.OPAQUE and "data" in node:
        return follow(node["data"])
    if node.kind is Kind.OPAQUE and node.tag not in TAGS:
        raise node.record.too_new(node.tag)
    if node.tag == "config.file":
        return {name: folders.file_of(node, path) for name, path in node["files"]}
    if node.tag == "pyarrow.dataset":
        return _fields(node) | {"parts": {path: folders.file_of(node, path) for path in node["parts"]}}
    if node.tag == "weakref":
        return follow(node["to"])
    fields = _fields(node)
    is_one_value = node.kind is Kind.VALUE and len(fields) == 1
    return next(iter(fields.values())) if is_one_value else fields


def _fields(node: Tagged) -> dict[str, Node]:
    """Return its attributes and its other fields. No attribute starts with `$`, so that settles a clash."""
    attributes = dict(entries(node.get("attributes", {})))
    return attributes | {
        f"${name}" if name in attributes else name: value
        for name, value in node.fields.items()
        if name not in _ABOUT_THE_CLASS and node.role(name) is not Role.RESTATED
    }
