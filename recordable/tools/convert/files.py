"""A single file of weights: safetensors, or what `torch.save` wrote."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from recordable.errors import UnsupportedError, damaged
from recordable.format import safetensors
from recordable.tools.convert.file_tensor import FileTensor, SourceFile
from recordable.tools.convert.source import Source
from recordable.tools.convert.torch_file import PICKLE, ZIP, read_lazily
from stores import Location, locate


class FileContent(NamedTuple):
    kind: str
    value: Any
    metadata: Mapping[str, str]


def read_file(source: Source, name: str) -> FileContent:
    """Its kind is told by its content, whatever it is called."""
    file, location = SourceFile.of(source.take(name)), source.folder / name
    with file.path.open("rb") as opened:
        start = opened.read(9)
    if start[8:] == b"{":
        return _read_safetensors(file, location)
    if start.startswith((ZIP, PICKLE)):
        return FileContent("torch.save", read_lazily(file, location), {})
    raise UnsupportedError(
        f"{location} is neither a safetensors file nor one that `torch.save` wrote.",
        file=location,
        remedy="It is a pointer of Git LFS: run `git lfs pull`." if start == b"version h" else None,
    )


def _read_safetensors(file: SourceFile, name: Location) -> FileContent:
    import torch

    try:
        header = safetensors.read_header(locate(file.path).read_bytes, file.size)
    except ValueError as error:
        raise damaged(name, f"is not a valid safetensors file: {error}") from None
    tensors = {}
    for tensor, offset in header.tensors:
        if (typed := safetensors.to_stored(tensor)) is None or not hasattr(torch, typed[0]):
            raise UnsupportedError(
                f"{tensor.name} in {name} has the dtype {tensor.dtype}, which is not supported.", file=name
            )
        tensors[tensor.name] = FileTensor.dense(file, offset, *typed)
    return FileContent("safetensors", tensors, header.metadata)
