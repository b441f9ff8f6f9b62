"""The header of a safetensors file. A checkpoint's own are written for other tools, and never read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import NamedTuple

from recordable.checkpoint import strict_json

DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
} | {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
"""torch's name for each of the format's."""

_LARGEST_HEADER = 100_000_000
_ALIGNMENT = 64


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
    try:
        entries = strict_json.loads(start_of_file(8 + length)[8:])
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = []
        for name, entry in entries.items():
            first, last = entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (first, last, *entry["shape"])):
                raise ValueError(f"a size of {name} is not a natural number")
            tensors.append(
                (Tensor(name, str(entry["dtype"]), entry["shape"], last - first), 8 + length + first)
            )
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its header is malformed ({error!r})") from None
    _check_layout(tensors, 8 + length, size)
    return Header(tensors, metadata)


def _check_layout(tensors: Iterable[tuple[Tensor, int]], position: int, size: int) -> None:
    for tensor, offset in sorted(tensors, key=lambda each: (each[1], each[0].nbytes)):
        if offset != position or tensor.nbytes < 0:
            raise ValueError(f"{tensor.name} does not start where the tensor before it ends")
        if tensor.dtype in DTYPES and tensor.nbytes != math.prod(tensor.shape) * _itemsize(tensor.dtype):
            raise ValueError(f"the shape and the size of {tensor.name} disagree")
        position += tensor.nbytes
    if position != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {position:,}")


def _itemsize(dtype: str) -> int:
    return 1 if dtype == "BOOL" else int(dtype.partition("_")[0].lstrip("BCFIU")) // 8


def aligned_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The format allows no padding, so only this order keeps every tensor aligned."""
    return sorted(tensors, key=lambda tensor: -_itemsize(tensor.dtype))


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
