"""Write one module's weights as a standard safetensors file."""

from __future__ import annotations

import io
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from recordable.api.load import rebuild
from recordable.api.open import context_for, find, read, sole_root
from recordable.api.save import dumps
from recordable.check import hooks
from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.plan import CHUNK, File, HashedChunks, Part
from recordable.checkpoint.stream import open_stream
from recordable.errors import MismatchError, NotFoundError, UnsupportedError, storage_errors
from recordable.format import safetensors
from recordable.format.records import Tagged
from recordable.logs import warn
from recordable.outline.build import outline
from recordable.outline.draw import summary
from recordable.outline.elements import elements_of
from recordable.outline.items import Item
from recordable.outline.weights import weights_at
from recordable.paths import Selector
from recordable.progress import progress
from recordable.settings import resolve
from stores import Location
from stores.pages import aligned_buffer
from stores.system import native


class Exported(NamedTuple):
    tensors: int
    size: int


def export(source: Location, target: Location, *, at: str = "", replace: bool = False) -> Exported:
    """The bytes go from file to file. Only a module that saved itself has to be loaded."""
    target = hooks.destination(target)
    with storage_errors(f"export {source} to {target}"):
        _check_target(target, replace)
        return read(source, lambda checkpoint: _export(checkpoint, target, at))


def _check_target(target: Location, replace: bool) -> None:
    if target.list() or (target.local_path and target.local_path.is_dir()):
        raise MismatchError(
            f"{target} is a folder.", file=target, remedy="Name the file to write, such as model.safetensors."
        )
    try:
        target.store.stat(target.path)
    except FileNotFoundError:
        return
    if not replace:
        raise MismatchError(f"{target} exists.", file=target, remedy="Use another name, or pass --replace.")
    with suppress(NotFoundError):
        find(target)
        raise MismatchError(f"{target} is part of a checkpoint.", file=target, remedy="Use another name.")


def _export(checkpoint: Checkpoint, target: Location, at: str) -> Exported:
    weights = weights_at(outline(checkpoint), Selector.parse(at))
    if weights is None:
        return _export_loaded(checkpoint, target, at)
    return _write(weights, checkpoint.files, target)


def _export_loaded(checkpoint: Checkpoint, target: Location, at: str) -> Exported:
    from torch import nn

    from recordable.codecs.torch.wrappers import Weights

    loaded = rebuild(sole_root(context_for(checkpoint, resolve())), Selector.parse(at))
    state = Weights(loaded).values if isinstance(loaded, nn.Module) else loaded
    if not isinstance(state, Mapping):
        raise MismatchError(
            f"{at or 'The root'} is a {type(loaded).__name__}.",
            path=at and str(at),
            remedy="Choose a module with --at.",
        )
    with open_stream(io.BytesIO(dumps(dict(state)))) as stream:
        entries = outline(stream).children
        return _write({str(name): each.resolved for name, each in entries.items()}, stream.files, target)


def _write(weights: Mapping[str, Item], files: Files, target: Location) -> Exported:
    parts: dict[str, Part] = {}
    tensors = []
    for name, item in weights.items():
        if isinstance(item.node, Tagged) and item.node.record.is_newer:
            raise item.node.record.too_new(item.node.tag)
        stored = item.stored
        typed = stored and safetensors.from_stored(item.tensor.get("dtype"), stored.shape)
        if not (stored and typed) or name == "__metadata__":
            raise UnsupportedError(
                f"The entry {name} ({summary(item)}) cannot go in a safetensors file.",
                path=name,
                remedy="Share the checkpoint itself.",
            )
        if _has_state_of_its_own(item.tensor):
            warn(
                f"Only the elements of {name} are exported, not the other state of its {item.tensor['class']}."
            )
        parts[name] = elements_of(stored, files)
        tensors.append(safetensors.Tensor(name, *typed, parts[name].nbytes))
    tensors = safetensors.aligned_order(tensors)
    content = [memoryview(safetensors.header_for(tensors)), *(parts[tensor.name] for tensor in tensors)]
    file = File(target.name, content, sum(part.nbytes for part in content))
    _write_atomically(file, target)
    return Exported(len(tensors), file.size)


def _has_state_of_its_own(tensor: Tagged) -> bool:
    """torch's own notes on a subclass have private names."""
    has_attributes = any(not name.startswith("_") for name in tensor.get("attributes", ()))
    return "class" in tensor and ("state" in tensor or has_attributes)


def _write_atomically(file: File, target: Location) -> None:
    """An object appears only once its upload is complete. A local file needs a rename for that."""
    store = target.store
    draft = f"{target.path}.{secrets.token_hex(4)}.tmp" if target.local_path else target.path
    try:
        with progress("Exporting", file.size) as advance:
            store.write(
                draft,
                file.size,
                HashedChunks(file, aligned_buffer(CHUNK), lambda _file, _offset, block: advance(len(block))),
            )
        if draft != target.path:
            os.replace(native(draft), native(target.path))
            store.sync(os.path.dirname(target.path))
    finally:
        if draft != target.path:
            store.delete(draft)
