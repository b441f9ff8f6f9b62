"""Make a checkpoint of what another tool, or an older program, wrote. The source is only read."""

from __future__ import annotations

import mmap
import os
import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from recordable.api.load import load
from recordable.api.open import NoManifestError, find
from recordable.api.save import save_content
from recordable.check import hooks
from recordable.checkpoint import folders
from recordable.checkpoint.files import Files
from recordable.engine.encoder import BARE_MAPPING, Content
from recordable.errors import (
    MismatchError,
    NotFoundError,
    UnsupportedError,
    damaged,
    needs_pickle,
    storage_errors,
)
from recordable.format import layout, safetensors
from recordable.format.manifest import FileInfo
from recordable.protocol.functions import runtime_load_recordable_mapping
from recordable.settings import resolve
from recordable.tools.copy import check_is_free
from stores import Location

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"


def convert(source: Location, target: Location, *, replace: bool = False) -> str:
    """Returns what the source was: "torch.save", "safetensors" or "older"."""
    source, target = hooks.source(source), hooks.destination(target)
    with storage_errors(f"convert {source}"):
        _check_apart(source, target)
        if not replace:
            check_is_free(target)
        metadata: dict[str, Any] = {}
        if source.list():
            kind, content = "older", _read_legacy(source)
        else:
            kind, obj = _read_file(_local_file(source), source, metadata)
            content = Content(obj)
    save_content(content, target, replace=True, metadata=metadata)  # type: ignore[arg-type]
    return kind


def _check_apart(source: Location, target: Location) -> None:
    ours, theirs = (
        PurePosixPath(Path(os.path.realpath(each.path)).as_posix() if each.local_path else str(each))
        for each in (source, target)
    )
    if theirs.is_relative_to(ours) or (ours.is_relative_to(theirs) and layout.all_saves(target.list())):
        raise MismatchError(
            f"Saving to {target} could change {source}.", file=target, remedy="Use a folder elsewhere."
        )


def _read_legacy(source: Location) -> Content:
    with suppress(NoManifestError):
        find(source)
        raise MismatchError(
            f"{source} needs no converting.", file=source, remedy="Use `recordable copy` to move it."
        )
    with suppress(NoManifestError):
        return Content(load(source))  # type: ignore[arg-type]
    if records := runtime_load_recordable_mapping(source):  # type: ignore[arg-type]
        return Content(records, bare_name=BARE_MAPPING)
    raise NotFoundError(
        f"{source} holds no records of an older program.",
        file=source,
        remedy="To convert a file in it, name that.",
    )


def _local_file(source: Location) -> Path:
    """The file itself, or a download that lasts until the process exits."""
    try:
        size = source.store.stat(source.path).size
    except FileNotFoundError:
        raise NotFoundError(
            f"There is nothing to convert at {source}.", file=source, remedy="Check the path."
        ) from None
    if source.local_path:
        return source.local_path
    files = Files(source.store, [source.path.rpartition("/")[0]], {source.name: FileInfo(size, None)})
    copy = folders.lasting_folder() / "download"
    folders.download(files, {source.name: copy})
    return copy


def _read_file(file: Path, name: Location, metadata: dict[str, Any]) -> tuple[str, Any]:
    with file.open("rb") as opened:
        start = opened.read(9)
    if start[8:] == b"{":
        return "safetensors", _read_safetensors(file, name, metadata)
    if start.startswith((_ZIP, _PICKLE)):
        return "torch.save", _read_torch(file, name, is_zip=start.startswith(_ZIP))
    raise UnsupportedError(
        f"{name} is neither a safetensors file nor one that `torch.save` wrote.", file=name
    )


def _read_safetensors(file: Path, name: Location, metadata: dict[str, Any]) -> dict[str, Any]:
    """The tensors are views of the mapped file, so a file larger than memory converts too."""
    import torch

    with file.open("rb") as opened:
        memory = memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY))
    try:
        header = safetensors.read_header(lambda size: bytes(memory[:size]), len(memory))
    except ValueError as error:
        raise damaged(name, f"is no sound safetensors file: {error}") from None
    metadata.update(header.metadata)
    tensors = {}
    for tensor, offset in header.tensors:
        if (typed := safetensors.to_stored(tensor)) is None or not hasattr(torch, typed[0]):
            raise UnsupportedError(
                f"{tensor.name} in {name} has the dtype {tensor.dtype}, which is not supported.", file=name
            )
        dtype, data = getattr(torch, typed[0]), memory[offset : offset + tensor.nbytes]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensors[tensor.name] = flat.reshape(typed[1])
    return tensors


def _read_torch(file: Path, name: Location, *, is_zip: bool) -> Any:
    import torch

    allows_pickle = resolve().allow_pickle
    try:
        if is_zip:
            _check_archive(file)
        return torch.load(file, map_location="cpu", weights_only=not allows_pickle, mmap=is_zip)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"{name} needs a class that cannot be imported ({error}).",
            file=name,
            remedy="Put its module on PYTHONPATH.",
        ) from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        if allows_pickle or not (isinstance(error, pickle.UnpicklingError) and "weights_only" in str(error)):
            raise damaged(name, f"cannot be read ({str(error).partition('. ')[0] or repr(error)})") from error
        held = re.search(r"GLOBAL ([\w.]+)", str(error))
        example = f", such as a {held[1]}" if held else ""
        raise needs_pickle(
            f"{name} holds more than weights{example}, and unpickling it can run any code.", file=name
        ) from None


def _check_archive(file: Path) -> None:
    """`torch.load` ignores the archive's checksums, and ours must not vouch for damage."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch can be told to write none.
                with archive.open(member) as content:
                    while content.read(1 << 20):
                        pass
