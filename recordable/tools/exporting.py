"""Write one module's weights as a standard safetensors file."""

from __future__ import annotations

import io
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from recordable.api.loading import rebuild
from recordable.api.opening import open_checkpoint
from recordable.api.saving import dumps
from recordable.checkpoint import reader, safetensors
from recordable.checkpoint.access import storage_errors
from recordable.checkpoint.files import Files
from recordable.checkpoint.plan import CHUNK, File, HashedChunks, Part
from recordable.checkpoint.reader import Checkpoint
from recordable.checkpoint.stream import open_stream
from recordable.errors import MismatchError, NotFoundError, UnsupportedError
from recordable.feedback import progress
from recordable.outline.building import outline, well_formed
from recordable.outline.drawing import summary
from recordable.outline.elements import elements_of
from recordable.outline.items import Item, dtype_name
from recordable.outline.weights import weights_at
from recordable.paths import Selector
from stores import Location
from stores.pages import aligned_buffer

_CODES = {name: code for code, name in safetensors.DTYPES.items()}


class Exported(NamedTuple):
    tensors: int
    size: int


def export(source: Location, target: Location, *, at: str = "", replace: bool = False) -> Exported:
    """The bytes go from file to file. Only a module that saved itself has to be loaded."""
    with storage_errors(f"export {source} to {target}"):
        _check_target(target, replace)
        return reader.read(source, lambda checkpoint: _export(checkpoint, target, at))


def _check_target(target: Location, replace: bool) -> None:
    if target.list() or (target.local_path and target.local_path.is_dir()):
        raise MismatchError(f"{target} is a folder. Name the file to write, such as model.safetensors.")
    try:
        target.store.stat(target.path)
    except FileNotFoundError:
        return
    if not replace:
        raise MismatchError(f"{target} exists. Use another name, or pass --replace.")
    with suppress(NotFoundError):
        reader.find(target)
        raise MismatchError(f"{target} is part of a checkpoint. Use another name.")


def _export(checkpoint: Checkpoint, target: Location, at: str) -> Exported:
    files = checkpoint.files
    with well_formed(files, checkpoint.root):
        weights = weights_at(outline(files, checkpoint.root), Selector.parse(at))
        if weights is not None:
            return _write(weights, files, target)
    return _export_loaded(checkpoint, target, at)


def _export_loaded(checkpoint: Checkpoint, target: Location, at: str) -> Exported:
    from torch import nn

    from recordable.codecs.torch.wrappers import Weights

    opened = open_checkpoint(checkpoint)
    with opened.source.parsing(opened.path):
        loaded = rebuild(opened, at)
    state = Weights(loaded).values if isinstance(loaded, nn.Module) else loaded
    if not isinstance(state, Mapping):
        raise MismatchError(f"{at or 'The root'} is a {type(loaded).__name__}. Choose a module with --at.")
    with open_stream(io.BytesIO(dumps(dict(state)))) as stream:
        entries = outline(stream.files, stream.root).children
        return _write({str(name): each.resolved for name, each in entries.items()}, stream.files, target)


def _write(weights: Mapping[str, Item], files: Files, target: Location) -> Exported:
    parts: dict[str, Part] = {}
    tensors = []
    for name, item in weights.items():
        code = _CODES.get(dtype_name(item.node)) if item.has_elements and "dtype" in item.node else None
        if code is None or name == "__metadata__":
            raise UnsupportedError(
                f"The entry {name} ({summary(item)}) cannot go in a safetensors file. Share the checkpoint itself."
            )
        parts[name] = elements_of(item.node, files)
        tensors.append(safetensors.Tensor(name, code, item.node["shape"], parts[name].nbytes))
    tensors = safetensors.aligned_order(tensors)
    content = [memoryview(safetensors.header_for(tensors)), *(parts[tensor.name] for tensor in tensors)]
    file = File(target.name, content, sum(part.nbytes for part in content))
    _write_atomically(file, target)
    return Exported(len(tensors), file.size)


def _write_atomically(file: File, target: Location) -> None:
    """An object appears only once its upload is complete. A local file needs a rename for that."""
    store = target.store
    draft = f"{target.path}.{secrets.token_hex(4)}.tmp" if target.local_path else target.path
    try:
        with progress("Exporting", file.size) as advance:
            store.write(draft, file.size, HashedChunks(file, aligned_buffer(CHUNK), advance))
        if draft != target.path:
            os.replace(draft, target.path)
            store.sync(os.path.dirname(target.path))
    finally:
        if draft != target.path:
            store.delete(draft)
