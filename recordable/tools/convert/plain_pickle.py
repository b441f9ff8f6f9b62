"""Read what `torch.save` wrote of ordinary tensors and plain values, and leave the tensors in the file.

`torch.load` cannot do that: it reads them, or maps them so that they stay resident once they have been copied.
"""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch

from recordable.codecs.torch.values import constant_name
from recordable.format.arrays import Box, reach
from recordable.format.dtypes import itemsize
from recordable.tools.convert.file_tensor import FileTensor, Piece, SourceFile

_STORAGES = {
    "torch.BFloat16Storage": "bfloat16",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.ComplexFloatStorage": "complex64",
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.ShortStorage": "int16",
    "torch.storage.UntypedStorage": "uint8",
}
_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a member of a zip file: the lengths of the two fields between it and the member's bytes."""


class _Storage(NamedTuple):
    start: int
    dtype: str
    nbytes: int


def read_archive(archive: zipfile.ZipFile, stream: IO[bytes], file: SourceFile, start: int = 0) -> Any:
    """The format since torch 1.6. `stream` is the archive, which lies in `file` from `start` on.

    Raises any exception if it holds anything else, or is damaged.
    """
    folder = archive.namelist()[0].partition("/")[0]
    if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
        raise ValueError("it is big-endian")

    def find(key: str, nbytes: int) -> int:
        member = archive.getinfo(f"{folder}/data/{key}")
        if member.compress_type != zipfile.ZIP_STORED or member.file_size != nbytes:
            raise ValueError(f"{member.filename} is compressed, or has the wrong size")
        stream.seek(member.header_offset)
        skipped: int = sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
        return start + member.header_offset + _LOCAL_HEADER.size + skipped

    return _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")), file, find).load()


def read_older_format(stream: IO[bytes], file: SourceFile) -> Any:
    """Five pickles, then the storages. Only the fifth has their order, so the fourth is read twice."""
    sizes: dict[str, int] = {}

    def load(find: Callable[[str, int], int] = sizes.setdefault) -> Any:
        return _Unpickler(stream, file, find).load()

    _magic, _version, system = load(), load(), load()
    value_at, _, keys = stream.tell(), load(), load()
    starts, end = {}, stream.tell()
    for key in keys:
        starts[key] = end + 8  # After its length.
        end = starts[key] + sizes[key]
    if not system["little_endian"] or end != stream.seek(0, io.SEEK_END):
        raise ValueError("it is big-endian, or has the wrong size")
    stream.seek(value_at)
    return load(lambda key, _: starts[key])


class _Unpickler(pickle.Unpickler):
    """It imports nothing that a pickle names, and lets it call only `OrderedDict` and three of these methods."""

    def __init__(self, stream: IO[bytes], file: SourceFile, find: Callable[[str, int], int]) -> None:
        super().__init__(stream, encoding="utf-8")
        self._file, self._find = file, find
        self._unclaimed: list[_Storage] = []
        """The storages that no tensor has been made of yet."""

    def load(self) -> Any:
        value = super().load()
        if self._unclaimed:
            raise ValueError("it holds a bare storage")
        return value

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_dtype,
            "torch._utils._rebuild_parameter": self._parameter,
        }
        return allowed.get(f"{module}.{name}") or _STORAGES[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _device, count, *views = saved
        if any(views) or dtype not in _STORAGES.values():
            raise ValueError("a storage is a view of another, or of an unknown type")
        nbytes = count * itemsize(dtype)
        self._unclaimed.append(_Storage(self._find(key, nbytes), dtype, nbytes))
        return self._unclaimed[-1]

    def _tensor(
        self, storage: _Storage, offset: int, shape: Any, steps: Any, requires_grad: bool, _hooks: Any
    ) -> FileTensor:
        self._unclaimed.remove(storage)
        size = itemsize(storage.dtype)
        shape, strides = tuple(shape), tuple(step * size for step in steps)
        are_natural = all(type(number) is int and number >= 0 for number in (offset, *shape, *steps))
        if not are_natural or offset * size + reach(shape, strides, size)[1] > storage.nbytes:
            raise ValueError("a tensor reaches outside its storage")
        piece = Piece(self._file, storage.start, offset * size, strides, Box((0,) * len(shape), shape))
        return FileTensor(storage.dtype, shape, (piece,), requires_grad)

    def _tensor_of_dtype(self, storage: _Storage, *arguments: Any) -> FileTensor:
        """The newer dtypes have no storage type."""
        *rest, dtype = arguments
        self._unclaimed.remove(storage)
        self._unclaimed.append(typed := storage._replace(dtype=constant_name(dtype)))
        return self._tensor(typed, *rest)

    def _parameter(self, tensor: FileTensor, requires_grad: bool, _hooks: Any) -> FileTensor:
        return tensor._replace(requires_grad=requires_grad, is_parameter=True)
