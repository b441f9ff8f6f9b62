"""NumPy arrays of any order and dtype."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordable.checkpoint.strided import Strided, copy_in_tiles
from recordable.codecs.numpy.dtypes import annotated, describe, dtype_from, raw_dtype, stored_dtype
from recordable.codecs.numpy.metadata import compare_metadata, store_metadata
from recordable.codecs.python.entries import match_other_kind
from recordable.engine.builder import Fields
from recordable.engine.codec import (
    TIED_BUT_DIFFERENT,
    ArrayCodec,
    Codec,
    Decoder,
    Encoder,
    Matcher,
    SharedMemory,
    shape_difference,
)
from recordable.engine.elements import Elements
from recordable.engine.live import are_equal, elements_of
from recordable.engine.memory import memory_at
from recordable.engine.plan import Assemble, AsStored, Build, CopyInto, Keep, Overwrite, Value
from recordable.engine.registry import codec
from recordable.format.arrays import StoredArray, reach
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath


def _address(array: np.ndarray) -> int:
    try:  # This takes a quarter of the time, but works only for a writable row-major array of numbers.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return int(array.__array_interface__["data"][0])


def _memory(array: np.ndarray) -> memoryview:
    return memory_at(_address(array), array.nbytes, array)


def _is_channels_last(array: np.ndarray) -> bool:
    """NumPy calls a transposed batch of gray images contiguous, but torch picks other kernels by its strides."""
    return array.ndim in (4, 5) and array.strides[1] == array.itemsize < array.strides[2]


def overwrite(live: np.ndarray, source: Value, path: TreePath) -> Overwrite:
    """Return the operation that fills a plain array from a value that is built, rather than read in place."""
    return Overwrite(path, live, np.copyto, (Assemble(np.asarray, (source,)),), elements=elements_of(live))


@codec
class NdarrayCodec(ArrayCodec):
    tag = "numpy.array"
    types = (np.ndarray, np.memmap)

    def encode(self, obj: np.ndarray, node: Fields, encoder: Encoder) -> None:
        node["dtype"], node["shape"] = describe(obj.dtype), list(obj.shape)
        store_metadata(obj.dtype, node, encoder)
        if obj.dtype.hasobject or not obj.itemsize:
            encoder.retag(node, ObjectArrayCodec.tag)["order"] = "F" if np.isfortran(obj) else "C"
            if obj.dtype.names is None:
                node["items"] = encoder.encode_items(obj.ravel().tolist())
            else:
                node["attributes"] = encoder.encode_fields(
                    {name: obj[name].copy() for name in obj.dtype.names}
                )
            return
        address, is_row_major = _address(obj), obj.flags.c_contiguous
        data = memory_at(address, obj.nbytes, obj) if is_row_major else Strided(obj)
        array = encoder.add_array(node, node["shape"], obj.itemsize, data)
        array.address = address
        if not is_row_major or _is_channels_last(obj):
            array.strides = obj.strides

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return annotated(decoder.array(node), node, decoder)

    def match(self, live: np.ndarray, node: Node, path: TreePath, matcher: Matcher) -> Value:
        is_scalar = has_tag(node, "numpy.scalar") and not live.ndim and live.flags.writeable
        if is_scalar and matcher.load(node)[0].dtype == live.dtype:  # Arithmetic turns a 0-d array into one.
            matcher.pair(live, node, path)
            return matcher.add(overwrite(live, AsStored(node), path))
        if not has_tag(node, self.tag, ObjectArrayCodec.tag):
            return match_other_kind(live, node, path, matcher)
        # A buffer that is flattened for use, as stable-baselines3's rollouts are, is still the same buffer.
        is_reshaped = (
            live.ndim != len(node["shape"]) and live.size == math.prod(node["shape"]) and not matcher.in_place
        )
        if is_reshaped or live.shape in ((0,), (0, *node["shape"][1:])) or not live.flags.writeable:
            return matcher.replace(live, node, path)
        if list(live.shape) != node["shape"]:
            return matcher.mismatch(live, path, shape_difference(live, node))
        dtype = dtype_from(node["dtype"])
        if dtype != live.dtype:
            if not np.can_cast(dtype, live.dtype, "same_kind" if dtype.kind in "fc" else "safe"):
                return matcher.mismatch(live, path, f"stored as {dtype}, but the target has {live.dtype}")
            matcher.different(path)
        compare_metadata(live, node, path, matcher)
        matcher.pair(live, node, path)
        if node.tag == ObjectArrayCodec.tag:
            matcher.supply(live.tolist(), deeply=True)
            # Built from a copy of the node, so that its items refer to live objects, itself included.
            return matcher.add(overwrite(live, Build(node.with_fields()), path))
        elements = self.elements_of(live)
        if elements and (other := matcher.first_source(elements, node)) is not node:
            first, second = matcher.load(other, node)
            is_same = first.astype(second.dtype).tobytes() == second.tobytes()
            return Keep(live) if is_same else matcher.mismatch(live, path, TIED_BUT_DIFFERENT)
        return matcher.add(CopyInto(path, live, node, elements=elements))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        if not isinstance(loaded, np.ndarray) or live.shape != loaded.shape:
            return False
        if live.dtype.hasobject or live.dtype.names:
            return are_equal(live.tolist(), loaded.tolist())
        return bool(((live == loaded) | ((live != live) & (loaded != loaded))).all())

    def elements_of(self, live: Any) -> Elements | None:
        return Elements.at(_address(live), "cpu", live, live.strides, 1) if live.size else None

    def open_memory(self, live: Any, stored: StoredArray) -> tuple[int, memoryview] | None:
        is_direct = live.flags.c_contiguous and dtype_from(stored.dtype) == live.dtype
        return (_address(live), _memory(live)) if is_direct else None

    def copy_into(self, live: Any, loaded: Any) -> None:
        np.copyto(live, loaded)

    def allocate(self, dtype: Any, shape: Sequence[int]) -> tuple[Any, memoryview]:
        array = np.empty(shape, raw_dtype(dtype))
        return array, _memory(array)

    def allocate_shared(self, nbytes: int) -> SharedMemory:
        return SharedMemory(np.empty(nbytes, np.uint8).data)

    def view(
        self,
        stored: StoredArray,
        shared: SharedMemory,
        offset: int,
        strides: Sequence[int] | None,
        device: str,
    ) -> Any:
        return np.ndarray(stored.shape, raw_dtype(stored.dtype), shared.memory, offset, strides)

    def arranged(self, array: Any, strides: Sequence[int] | None, device: str) -> Any:
        result = np.empty_like(array, order="F")
        if strides is not None and list(result.strides) != strides:
            low, high = reach(array.shape, strides, array.itemsize)
            result = np.ndarray(array.shape, array.dtype, np.zeros(high - low, np.uint8), -low, strides)
        copy_in_tiles(array, result)
        return result


@codec
class ObjectArrayCodec(Codec):
    """Arrays whose elements are not plain bytes. `NdarrayCodec` writes their nodes."""

    tag = "numpy.objects"

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        dtype, shape = stored_dtype(node, decoder), node["shape"]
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
