"""NumPy arrays of any order and dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.numpy.dtypes import describe, dtype_from, raw_dtype
from recordable.codecs.python.registered import Converter
from recordable.engine.codec import Apply, Codec, Folder, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.fills import TIED_BUT_DIFFERENT, Fill
from recordable.engine.memory import memory_at, reach
from recordable.engine.packing import Array
from recordable.engine.restorer import Restorer, keep
from recordable.engine.unpacking import ArrayCodec, Span
from recordable.paths import TreePath

_SAFETENSORS = {"|b1": "BOOL", "|i1": "I8", "|u1": "U8", "<c8": "C64"} | {
    f"<{kind}{size}": f"{kind.upper()}{size * 8}" for kind in "iuf" for size in (2, 4, 8)
}


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def _memory(array: np.ndarray) -> memoryview:
    return memory_at(_address(array), array.nbytes, array)


@dataclass(frozen=True)
class _Strided:
    """An array in row-major order, copied a few rows at a time."""

    array: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def copy_to(self, target: memoryview, start: int) -> None:
        row = self.nbytes // len(self.array)
        rows = np.ascontiguousarray(self.array[start // row : -(-(start + len(target)) // row)])
        target[:] = _memory(rows)[start % row :][: len(target)]


@codec
class NdarrayCodec(ArrayCodec):
    tag = "numpy.array"
    types = (np.ndarray, np.memmap)

    def encode(self, obj: np.ndarray, node: Tagged, encoder: Encoder) -> None:
        node["dtype"], node["shape"] = describe(obj.dtype), list(obj.shape)
        if obj.dtype.hasobject or not obj.itemsize:
            node["$"], node["order"] = ObjectArrayCodec.tag, "F" if np.isfortran(obj) else "C"
            if obj.dtype.names is None:
                node["items"] = encoder.encode_items(obj.ravel().tolist())
            else:
                node["attributes"] = encoder.encode_fields(
                    {name: obj[name].copy() for name in obj.dtype.names}
                )
            return
        strides = None if obj.flags.c_contiguous else obj.strides
        data = _Strided(obj) if strides else _memory(obj)
        name, dtype = encoder.array_name(), _SAFETENSORS.get(obj.dtype.str)
        encoder.add_array(
            Array(node, encoder.draft, name, dtype, node["shape"], obj.itemsize, data, _address(obj), strides)
        )

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.array(node)

    def restore(self, live: np.ndarray, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if tag_of(node) not in (self.tag, ObjectArrayCodec.tag):
            return restorer.wrong_kind(live, node, path)
        if live.shape in ((0,), (0, *node["shape"][1:])) or not live.flags.writeable:
            return restorer.by_convention(live, node, path)
        if list(live.shape) != node["shape"]:
            return restorer.wrong_shape(live, node, path)
        dtype = dtype_from(node["dtype"])
        if dtype != live.dtype:
            if not np.can_cast(dtype, live.dtype, "same_kind" if dtype.kind in "fc" else "safe"):
                return restorer.mismatch(live, path, f"stored as {dtype}, but the target has {live.dtype}")
            restorer.different(path)
        restorer.pair(live, node)
        if node["$"] == ObjectArrayCodec.tag:
            # Built from a copy of the node, so that its items refer to live objects, itself included.
            saved = restorer.later(dict(node))
            restorer.supply_all(live.tolist())
            return restorer.in_place(live, lambda: np.copyto(live, saved()))
        elements = _address(live), live.dtype, live.shape, live.strides
        if (other := restorer.fills.source_of(live, node, elements)) is not node:
            first, second = Decoder(restorer.source).load([other, node])
            is_same = first.astype(second.dtype).tobytes() == second.tobytes()
            return keep(live) if is_same else restorer.mismatch(live, path, TIED_BUT_DIFFERENT)
        is_direct = dtype == live.dtype and live.flags.c_contiguous
        memory = _memory(live) if is_direct else None
        restorer.fills.add(Fill(node, lambda array: np.copyto(live, array), memory, _address(live)))
        return keep(live)

    def itemsize(self, node: Tagged) -> int:
        return raw_dtype(node).itemsize

    def allocate(self, node: Tagged, nbytes: int) -> tuple[Any, memoryview]:
        array = np.empty(node["shape"], raw_dtype(node))
        return array, _memory(array)

    def allocate_span(self, nbytes: int) -> Span:
        return Span(np.empty(nbytes, np.uint8).data)

    def view(self, node: Tagged, span: Span, offset: int, strides: Sequence[int] | None, device: str) -> Any:
        return np.ndarray(node["shape"], raw_dtype(node), span.memory, offset, strides)

    def arranged(self, array: Any, strides: Sequence[int] | None, device: str) -> Any:
        result = np.empty_like(array, order="F")
        if strides is not None and list(result.strides) != strides:
            low, high = reach(array.shape, strides, array.itemsize)
            result = np.ndarray(array.shape, array.dtype, np.zeros(high - low, np.uint8), -low, strides)
        result[...] = array
        return result


@codec
class ObjectArrayCodec(Codec):
    """Arrays whose elements are not plain bytes. `NdarrayCodec` writes their nodes."""

    tag = "numpy.objects"

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        dtype, shape = dtype_from(node["dtype"]), node["shape"]
        if "items" not in node:
            fields = decoder.decode_fields(node["attributes"])
            shape = next(iter(fields.values())).shape[: len(shape)] if fields else shape
            array = np.empty(shape, dtype, node["order"])
            for name, values in fields.items():
                array[name] = values
            return array
        array = np.empty(len(node["items"]), dtype).reshape(shape, order=node["order"])
        decoder.remember(node, array)
        for index, item in zip(np.ndindex(*shape), node["items"], strict=True):
            array[index] = decoder.decode(item)
        return array


@codec
class ArraySubclassCodec(Converter):
    tag = "numpy.subclass"
    types = (np.ma.MaskedArray, np.matrix, np.recarray)

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        data = {"kind": type(obj).__name__, "array": np.asarray(obj)}
        if isinstance(obj, np.ma.MaskedArray):
            data["masking"] = {"mask": obj.mask, "fill_value": obj.fill_value, "hard_mask": obj.hardmask}
        return data

    def from_data(self, data: Any, version: int) -> Any:
        if "masking" in data:
            return np.ma.MaskedArray(data["array"], **data["masking"])
        return data["array"].view({"matrix": np.matrix, "recarray": np.recarray}[data["kind"]])

    def can_refill(self, live: Any, node: Tagged) -> bool:
        data = node["data"]
        is_alike = data["kind"] == type(live).__name__ and data["array"].get("dtype") == describe(live.dtype)
        return bool(is_alike and data["array"]["shape"] == list(live.shape) and live.flags.writeable)

    def refill(self, live: Any, loaded: Any) -> None:
        np.copyto(np.asarray(live), np.asarray(loaded))
        if isinstance(live, np.ma.MaskedArray):
            live.soften_mask()
            live.mask, live.fill_value = loaded.mask, loaded.fill_value
            if loaded.hardmask:
                live.harden_mask()
