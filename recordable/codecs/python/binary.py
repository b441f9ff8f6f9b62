"""Bytes: in the JSON when they are short, and in a tensor file otherwise."""

from __future__ import annotations

import array
import base64
import math
import operator
from collections.abc import Sequence
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import ArrayCodec, Decoder, Encoder, Matcher, SharedMemory
from recordable.engine.plan import AsStored, Update, Value
from recordable.engine.registry import add
from recordable.format.arrays import StoredArray
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath

_LONGEST_INLINE = 256


class BinaryCodec(ArrayCodec):
    def __init__(self, kind: type) -> None:
        self.tag, self.types, self.has_identity = kind.__name__, (kind,), kind is not bytes

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        data = memoryview(bytes(obj))  # A view of a mutable one would forbid resizing it.
        if isinstance(obj, array.array):
            node["typecode"], node["itemsize"] = obj.typecode, obj.itemsize
        if len(data) <= _LONGEST_INLINE:
            node["base64"] = base64.b64encode(data).decode()
        else:
            node["shape"] = [len(data)]
            encoder.add_array(node, [len(data)], 1, data)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        data = decoder.array(node) if node.array else base64.b64decode(node["base64"], validate=True)
        if self.tag != "array":
            return self.types[0](data)
        if array.array(node["typecode"]).itemsize != node["itemsize"]:  # As a C long does on Windows.
            raise ValueError(f"its items have {node['itemsize']} bytes, and another size on this platform")
        return array.array(node["typecode"], bytes(data))

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        typecode = getattr(live, "typecode", None)
        if not (self.has_identity and has_tag(node, self.tag)) or node.get("typecode") != typecode:
            return matcher.replace(live, node, path)
        matcher.pair(live, node, path)
        return matcher.add(Update(path, live, operator.setitem, (slice(None), AsStored(node))))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return isinstance(loaded, bytes | bytearray | array.array) and bytes(live) == bytes(loaded)

    def allocate(self, dtype: Any, shape: Sequence[int]) -> tuple[Any, memoryview]:
        data = bytearray(math.prod(shape))
        return data, memoryview(data)

    def view(
        self,
        stored: StoredArray,
        shared: SharedMemory,
        offset: int,
        strides: Sequence[int] | None,
        device: str,
    ) -> Any:
        return shared.memory


for _kind in (bytes, bytearray, array.array):
    add(BinaryCodec(_kind))
