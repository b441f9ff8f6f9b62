"""The header of a safetensors file. Loading never reads one: the records say where each array lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import NamedTuple

from recordable.format import strict_json
from recordable.format.dtypes import BY_CODE, BY_NAME

_LARGEST_HEADER = 100_000_000
_ALIGNMENT = 64
_ENTRY = {"dtype": str, "shape": [int], "data_offsets": [int, int]}


class Tensor(NamedTuple):
    name: str
    dtype: str
    """As the format calls it."""
    shape: Sequence[int]
    nbytes: int


class Header(NamedTuple):
    tensors: list[tuple[Tensor, int]]
    """Each with the offset of its bytes in the file, in the order of the header."""
    metadata: Mapping[str, str]


def read_header(start_of_file: Callable[[int], bytes | bytearray], size: int) -> Header:
    """Parse the header of a file of `size` bytes, asking for as many as it takes. Raises `ValueError`."""
    length = int.from_bytes(start_of_file(min(size, 8)), "little")
    if length > min(size - 8, _LARGEST_HEADER):
        raise ValueError("its header is longer than the file")
    entries = strict_json.loads(start_of_file(8 + length)[8:])
    metadata = (entries.pop("__metadata__", None) or {}) if isinstance(entries, dict) else None
    if not (isinstance(metadata, dict) and strict_json.conforms(entries, {str: _ENTRY})):
        raise ValueError("its header is malformed")
    tensors = []
    for name, entry in entries.items():
        first, last = entry["data_offsets"]
        if min(first, last, *entry["shape"]) < 0:
            raise ValueError(f"a size of {name} is not a natural number")
        tensors.append((Tensor(name, entry["dtype"], entry["shape"], last - first), 8 + length + first))
    _check_layout(tensors, 8 + length, size)
    return Header(tensors, metadata)


def _check_layout(tensors: Iterable[tuple[Tensor, int]], position: int, size: int) -> None:
    for tensor, offset in sorted(tensors, key=lambda each: (each[1], each[0].nbytes)):
        if offset != position or tensor.nbytes < 0:
            raise ValueError(f"{tensor.name} does not start where the tensor before it ends")
        known = BY_CODE.get(tensor.dtype)
        if known and 8 * tensor.nbytes != math.prod(tensor.shape) * known.bits:
            raise ValueError(f"the shape and the size of {tensor.name} disagree")
        position += tensor.nbytes
    if position != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {position:,}")


def from_stored(dtype: object, shape: Sequence[int]) -> tuple[str, Sequence[int]] | None:
    """Return the dtype and shape that safetensors gives an array of torch or NumPy; None if it has none."""
    known = BY_NAME.get(dtype) if type(dtype) is str else None
    if known is None or known.packed == 1:
        return known and (known.code, shape)
    return (known.code, [*shape[:-1], shape[-1] * known.packed]) if shape else None


def to_stored(tensor: Tensor) -> tuple[str, Sequence[int]] | None:
    """Return torch's dtype and shape for a tensor of safetensors; None if torch has none."""
    known, shape = BY_CODE.get(tensor.dtype), tensor.shape
    if known is None or known.torch is None:
        return None
    if known.packed == 1:
        return known.torch, shape
    if not shape or shape[-1] % known.packed:
        return None
    return known.torch, [*shape[:-1], shape[-1] // known.packed]


def aligned_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The format allows no padding, so only this order keeps every tensor aligned."""
    return sorted(tensors, key=lambda tensor: -BY_CODE[tensor.dtype].bits)


def header_for(tensors: Iterable[tuple[str, str, Sequence[int], int]]) -> bytes:
    """What comes before the bytes of these `Tensor`s, laid end to end. `json.dumps` would take twice as long."""
    entries, end = ['{"__metadata__":{"format":"pt"}'], 0
    for name, dtype, shape, nbytes in tensors:
        start, end = end, end + nbytes
        entries.append(
            f'{quoted(name)}:{{"dtype":"{dtype}","shape":{[*shape]},"data_offsets":[{start},{end}]}}'
        )
    text = ",".join(entries).encode() + b"}"
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
