"""Find the tensors that hold a NaN, while their bytes pass through the processor's cache to be hashed."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from recordable.checkpoint.files import Files
from recordable.checkpoint.plan import CHUNK, File, PlacedTensor, Span
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.format.dtypes import BY_CODE
from recordable.format.safetensors import read_header
from stores.pages import aligned_buffer

S = TypeVar("S", Span, PlacedTensor)

_NATIVE = {"F32": "<f4", "F64": "<f8", "C64": "<f4"}
# NumPy lacks these types, or is slow at them. Each has its size, and the largest magnitude that is a number.
_BY_MAGNITUDE = {"BF16": (2, 0x7F80), "F16": (2, 0x7C00), "F8_E5M2": (1, 0x7C), "F8_E4M3": (1, 0x7E)}
_BY_BYTE = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}


class NanSearch:
    """One for each save. Several threads may use it, each on a file of its own."""

    def __init__(self) -> None:
        self.found: set[PlacedTensor] = set()
        self._spans: dict[str, Sequence[Span]] = {}

    def look_at(self, file: File, offset: int, data: memoryview) -> None:
        if file.tensors is None:
            return
        if file.path not in self._spans:
            self._spans[file.path] = file.tensors.spans()
        if any(_with_nan(self._spans[file.path], offset, data)):
            self.found.update(_with_nan(file.tensors.each(), offset, data))


class EarlierTensors:
    """The tensors of a stored checkpoint. If `are_all_clean` is known, only headers are read."""

    def __init__(self, files: Files, *, are_all_clean: bool) -> None:
        self._files, self._are_all_clean = files, are_all_clean
        self._by_owner: dict[str, dict[str, StoredBytes]] = {}

    def was_clean(self, tensor: PlacedTensor) -> bool:
        """A tensor that is not there is new, and may bring its NaNs along. A parameter may not: it was renamed."""
        if (owner := _owner(tensor.file)) not in self._by_owner:
            self._by_owner[owner] = dict(self._tensors_of(owner))
        if (stored := self._by_owner[owner].get(_bare(tensor.name))) is None:
            return tensor.is_parameter
        chunks = File("", [stored], stored.nbytes).chunks
        return self._are_all_clean or not any(
            has_nan(each, tensor.dtype) for each in chunks(aligned_buffer(CHUNK))
        )

    def _tensors_of(self, owner: str) -> Iterator[tuple[str, StoredBytes]]:
        for path, (size, _) in self._files.listing.items():
            if path.endswith(".safetensors") and _owner(path) == owner:
                header = read_header(functools.partial(self._start_of, path), size)
                for tensor, offset in header.tensors:
                    yield _bare(tensor.name), StoredBytes(self._files, path, offset, tensor.nbytes)

    def _start_of(self, path: str, count: int) -> bytearray:
        return StoredBytes(self._files, path, 0, count).read()


def _owner(path: str) -> str:
    """Where a file's record is in the state: its folder less the class names, which have dots, and may change."""
    return "/".join(name for name in path.split("/") if "." not in name)


def _bare(name: str) -> str:
    """Return a name that is the same whether or not the tensor shares its memory with others."""
    return name.removesuffix(":storage")


def _with_nan(spans: Sequence[S], offset: int, data: memoryview) -> Iterator[S]:
    for span in spans:
        start, end = span.start - offset, span.end - offset
        if start < 0 < end:
            start %= max(BY_CODE[span.dtype].bits // 8, 1)  # To the first element that begins in this block.
        if 0 <= start < min(end, len(data)) and has_nan(data[start:end], span.dtype):
            yield span


def has_nan(data: memoryview, dtype: str) -> bool:
    """Each test is a maximum, which takes no memory. `dtype` is as safetensors calls it."""
    import numpy as np

    def largest(kind: str) -> float:
        values = np.frombuffer(data, kind, len(data) // int(kind[2:]))
        return float(np.maximum.reduce(values, initial=0))

    if dtype in _NATIVE:
        return bool(np.isnan(largest(_NATIVE[dtype])))
    if dtype in _BY_MAGNITUDE:
        size, limit = _BY_MAGNITUDE[dtype]
        sign = 1 << (8 * size - 1)
        return largest(f"<i{size}") > limit or largest(f"<u{size}") > sign | limit
    return dtype in _BY_BYTE and _BY_BYTE[dtype] in np.frombuffer(data, np.uint8)
