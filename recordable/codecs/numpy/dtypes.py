"""NumPy dtypes, and scalars of any of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Unstorable
from recordable.engine.registry import add, codec
from recordable.format.records import Tagged

NUMBER_NAMES = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIqQefdFD"}
"""The usual dtypes, for which a state may ask a great many times."""


def describe(dtype: np.dtype[Any]) -> Any:
    """A dtype as JSON: a string, or for a structured one the dict or pair that `np.dtype` takes."""
    if name := NUMBER_NAMES.get(dtype):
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


def dtype_from(described: Any) -> np.dtype[Any]:
    if isinstance(described, dict):
        described = described | {"formats": [dtype_from(each) for each in described["formats"]]}
    elif isinstance(described, list):
        described = dtype_from(described[0]), tuple(described[1])
    dtype: np.dtype[Any] = np.dtype(described)
    return dtype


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
        return np.frombuffer(bytearray.fromhex(node["bytes"]), raw_dtype(node["dtype"]))[0]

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

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return dtype_from(node["value"])

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live == loaded)


add(ScalarCodec(), when=lambda cls: issubclass(cls, np.generic))
