"""NumPy dtypes, and scalars of any of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from recordable.codecs.numpy.metadata import METADATA, metadata_in, store_metadata
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Unstorable
from recordable.engine.live import are_equal
from recordable.engine.registry import add, codec
from recordable.format.records import Tagged

_NUMBER_NAMES = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIqQefdFD"}
"""The usual dtypes, for which a state may ask a great many times."""


def describe(dtype: np.dtype[Any]) -> Any:
    """A dtype as JSON: a string, or for a structured one the dict or pair that `np.dtype` takes."""
    if name := _NUMBER_NAMES.get(dtype):
        return name
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        described = {"names": list(dtype.names), "formats": [describe(field[0]) for field in fields]}
        described |= {"offsets": [field[1] for field in fields], "titles": [(*f, None)[2] for f in fields]}
        return described | {"itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    if dtype.subdtype:
        return [describe(dtype.subdtype[0]), list(dtype.shape)]
    if dtype.kind == "T" and not hasattr(dtype, "na_object"):
        return "T"
    if dtype.kind == "T" or np.dtype(dtype.str) != dtype:
        raise Unstorable(f"the dtype {dtype} is not one of NumPy's own", is_essential=True)
    return dtype.str


def dtype_from(described: Any, metadata: Sequence[Any] = ()) -> np.dtype[Any]:
    """The reverse of `describe`, and of `metadata_in`."""

    def part(position: int, inner: Any) -> np.dtype[Any]:
        return dtype_from(inner, [[at[1:], each] for at, each in metadata if at[:1] == [position]])

    if isinstance(described, dict):
        described = described | {"formats": [part(*each) for each in enumerate(described["formats"])]}
    elif isinstance(described, list):
        described = part(0, described[0]), tuple(described[1])
    dtype: np.dtype[Any] = np.dtype(described)
    for at, each in metadata:
        if not at:
            dtype = np.dtype(dtype, metadata=each)
    return dtype


def stored_dtype(node: Tagged, decoder: Decoder, field: str = "dtype") -> np.dtype[Any]:
    return dtype_from(node[field], decoder.decode(node.get(METADATA)) or ())


def annotated(array: Any, node: Tagged, decoder: Decoder) -> Any:
    """Give an array that was read from bytes the metadata of its dtype."""
    return array.view(stored_dtype(node, decoder)) if METADATA in node else array


def raw_dtype(described: Any) -> np.dtype[Any]:
    dtype = dtype_from(described)
    if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"{dtype} cannot be read from bytes")
    return dtype


class ScalarCodec(Codec):
    tag = "numpy.scalar"
    has_identity = False

    def encode(self, obj: np.generic, node: Fields, encoder: Encoder) -> None:
        node["dtype"] = describe(obj.dtype)
        store_metadata(obj.dtype, node, encoder)
        if isinstance(obj, np.record):
            node["is_record"] = True
        if obj.dtype.hasobject:
            raise Unstorable("it is a row of a structured array that holds objects")
        is_readable = obj.dtype.kind in "biu" or (obj.dtype.kind == "f" and obj.itemsize <= 8)
        if is_readable or obj.dtype.kind in "SU":
            node["value"] = encoder.encode_here(obj.item())
        else:
            node["bytes"] = obj.tobytes().hex()

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        if "value" in node:
            return dtype_from(node["dtype"]).type(decoder.decode(node["value"]))
        array = annotated(
            np.frombuffer(bytearray.fromhex(node["bytes"]), raw_dtype(node["dtype"])), node, decoder
        )
        return (array.view(np.recarray) if node.get("is_record") else array)[0]

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return repr(live) == repr(loaded)


@codec
class DtypeCodec(Codec):
    tag = "numpy.dtype"
    types = (np.dtype,)
    takes_subclasses = True
    has_identity = False

    def encode(self, obj: np.dtype[Any], node: Fields, encoder: Encoder) -> None:
        node["value"] = describe(obj)
        store_metadata(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return stored_dtype(node, decoder, "value")

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live == loaded) and are_equal(metadata_in(live), metadata_in(loaded))


add(ScalarCodec(), when=lambda cls: issubclass(cls, np.generic))
