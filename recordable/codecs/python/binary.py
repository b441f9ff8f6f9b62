"""Bytes: in the JSON when they are short, and in a tensor file otherwise."""

from __future__ import annotations

import array
import base64
import operator
from collections.abc import Sequence
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.engine.codec import Apply, add
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.packing import Array
from recordable.engine.restorer import Restorer
from recordable.engine.unpacking import ArrayCodec, Span
from recordable.paths import TreePath

_LONGEST_INLINE = 256


class BinaryCodec(ArrayCodec):
    def __init__(self, kind: type) -> None:
        self.tag, self.types, self.has_identity = kind.__name__, (kind,), kind is not bytes

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        data = memoryview(bytes(obj))  # A view of a mutable one would forbid resizing it.
        if isinstance(obj, array.array):
            node["typecode"], node["itemsize"] = obj.typecode, obj.itemsize
        if len(data) <= _LONGEST_INLINE:
            node["base64"] = base64.b64encode(data).decode()
        else:
            node["shape"] = [len(data)]
            encoder.add_array(Array(node, encoder.draft, encoder.array_name(), "U8", [len(data)], 1, data))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        data = decoder.array(node) if "at" in node else base64.b64decode(node["base64"], validate=True)
        if self.tag != "array":
            return self.types[0](data)
        if array.array(node["typecode"]).itemsize != node["itemsize"]:  # As a C long does on Windows.
            raise ValueError(f"its items have {node['itemsize']} bytes, and another size on this platform")
        return array.array(node["typecode"], bytes(data))

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        is_fillable = self.has_identity and tag_of(node) == self.tag
        if not is_fillable or node.get("typecode") != getattr(live, "typecode", None):
            return restorer.by_convention(live, node, path)
        (saved,) = restorer.stored.load([node])
        restorer.pair(live, node)
        return restorer.in_place(live, lambda: operator.setitem(live, slice(None), saved))

    def itemsize(self, node: Tagged) -> int:
        return 1

    def allocate(self, node: Tagged, nbytes: int) -> tuple[Any, memoryview]:
        data = bytearray(nbytes)
        return data, memoryview(data)

    def view(self, node: Tagged, span: Span, offset: int, strides: Sequence[int] | None, device: str) -> Any:
        return span.memory


for _kind in (bytes, bytearray, array.array):
    add(BinaryCodec(_kind))
