"""The names that a user knows, in place of the format's tags.

They are for `show`'s text alone. Two values may read the same here, and scripts rely on the tags in JSON.
"""

from __future__ import annotations

import base64
from contextlib import suppress

from recordable.format.dtypes import display_name
from recordable.format.records import Tagged
from recordable.format.tags import Kind
from recordable.outline.literals import literal

NAMES = {
    "attachment": "file",
    "decimal": "Decimal",
    "fraction": "Fraction",
    "hint": "type hint",
    "keras.member": "part of a Keras model",
    "logger": "logging.getLogger",
    "numpy.bit_generator": "numpy.random.BitGenerator",
    "numpy.generator": "numpy.random.Generator",
    "numpy.random_state": "numpy.random.RandomState",
    "numpy.seed_sequence": "numpy.random.SeedSequence",
    "partial": "functools.partial",
    "path": "Path",
    "pattern": "re.compile",
    "pickle": "pickled value",
    "posix_path": "PurePosixPath",
    "random": "random.Random",
    "sentence_transformers.distance": "function",
    "torch.averaging": "function",
    "torch.generator": "torch.Generator",
    "torch.lazy": "uninitialized tensor",
    "torch.nested": "nested tensor",
    "weakref": "weakref.ref",
    "windows_path": "PureWindowsPath",
    "zoneinfo": "ZoneInfo",
}
"""Any other tag is its type's own name, or stands beside a class."""

_TENSOR_KINDS = {"torch.meta": "meta", "torch.quantized": "quantized", "torch.sparse": "sparse"}


def spelled(node: Tagged) -> str | None:
    """Return a small value as its type would print it."""
    match node.tag, node.fields:
        case "ellipsis", _:
            return "..."
        case "enum", {"class": str(owner), "value": value}:
            return f"{owner}({literal(value, spell=spelled)})"
        case "hint", {"name": str(name)}:
            return name
        case "torch.constant", {"value": str(name)}:
            return f"torch.{name}"
        case "torch.size", {"value": shape}:
            return f"torch.Size({literal(shape)})"
        case "numpy.scalar", {"dtype": dtype, "value": value}:
            return f"numpy.{display_name(dtype)}({literal(value)})"
        case "numpy.scalar", {"dtype": dtype}:
            return f"{display_name(dtype)} scalar"
        case "bytes" | "bytearray", {"base64": str(text)}:
            with suppress(ValueError):
                return repr(base64.b64decode(text))
        case tag, {"value": value, **rest} if not rest:
            arguments = value if isinstance(value, list) else [value]
            return f"{NAMES.get(tag, tag)}({', '.join(literal(each, spell=spelled) for each in arguments)})"
    return "function" if node.declared.kind is Kind.CODE else None


def tensor_kind(node: Tagged) -> str:
    """Return what sets a tensor or an array apart from an ordinary one, if anything."""
    if node.declared.kind is Kind.ARRAY and "dtype" not in node:
        return node.tag  # Such as `bytes`.
    return _TENSOR_KINDS.get(node.tag) or (node.class_name or "").rpartition(".")[2]
