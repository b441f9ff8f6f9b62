"""Read stored arrays into new memory: their final one, wherever that can be done."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recordable.checkpoint.handle import Checkpoint, ReadRequest
from recordable.engine.codec import ArrayCodec, SharedMemory, Upload
from recordable.format.arrays import Box, Span, StoredArray, check_claims

_STAGED_BYTES = 128 << 20
"""How much is read before it is passed on, where it cannot be read straight into place."""
MOST_REQUESTS = 20_000
"""In one read. Each takes some hundred bytes while it is under way."""


@dataclass(slots=True)
class Wanted:
    key: Any
    """Comes back with the array."""
    stored: StoredArray
    codec: ArrayCodec
    device: str = "cpu"
    box: Box | None = None


class Uploads:
    """Those of one read, which are carried out together."""

    def __init__(self) -> None:
        self._by_codec: dict[ArrayCodec, list[Upload]] = {}

    def add(self, codec: ArrayCodec, upload: Upload) -> None:
        self._by_codec.setdefault(codec, []).append(upload)

    def run(self, checkpoint: Checkpoint) -> None:
        for codec, uploads in self._by_codec.items():
            codec.upload(uploads, checkpoint)


def unpack(
    wanted: Sequence[Wanted], checkpoint: Checkpoint, *, mapped: bool = False, transient: bool = False
) -> Iterator[tuple[Any, Any]]:
    """Yield each key with its array. If the caller drops `transient` ones, memory stays bounded."""
    files = checkpoint.files
    files.find_all(check_claims({each.stored for each in wanted}, files))
    requests: list[ReadRequest] = []
    filling: list[tuple[Sequence[Wanted], Any]] = []
    uploads, uploaded = Uploads(), list[tuple[Any, Any]]()
    staged = 0
    for group in _sharing_memory(wanted):
        first = group[0]
        stored, codec, device, box = first.stored, first.codec, first.device, first.box
        if device != "cpu" and not mapped and (arrays := _on_their_device(group, uploads)):
            uploaded += arrays
            continue
        stored = stored.storage() if stored.view and not box else stored
        if mapped and stored.nbytes and (run := stored.run) and (whole := files.map(run.file)):
            held: Any = SharedMemory(whole[run.offset : run.offset + stored.nbytes])
        elif stored is not first.stored:
            codec = next((each.codec for each in group if each.codec.allocates_shared), codec)
            held = codec.allocate_shared(stored.nbytes)
            requests.append((stored, held.memory, None))
        else:
            held, memory = codec.allocate(stored.dtype, box.sizes if box else stored.shape)
            requests.append((stored, memory, box))
        filling.append((group, held))
        if transient or device != "cpu" or stored.strides:
            staged += stored.nbytes
        if staged >= _STAGED_BYTES or len(requests) >= MOST_REQUESTS:
            checkpoint.read(requests)
            yield from _finished(filling)
            requests, filling, staged = [], [], 0
    checkpoint.read(requests)
    yield from _finished(filling)
    uploads.run(checkpoint)
    yield from uploaded


def _sharing_memory(wanted: Iterable[Wanted]) -> Iterator[Sequence[Wanted]]:
    views: dict[Span, list[Wanted]] = {}
    for each in wanted:
        if each.stored.view and not each.box:
            views.setdefault(each.stored.view, []).append(each)
        else:
            yield (each,)
    yield from views.values()


def _on_their_device(group: Sequence[Wanted], uploads: Uploads) -> list[tuple[Any, Any]]:
    """Make the arrays there, for `uploads` to fill. Return none if they have to be made on the CPU first."""
    first = group[0]
    stored, codec, device = first.stored, first.codec, first.device
    if first.box or any(each.device != device for each in group):
        return []
    whole = stored.storage() if stored.view else stored
    if (new := codec.allocate_on(device, whole)) is None:
        return []
    uploads.add(codec, Upload(whole, new))
    if not stored.view:
        return [(first.key, new)]
    return list(_finished([(group, SharedMemory(memoryview(b""), {device: new}))]))


def _finished(filled: Iterable[tuple[Sequence[Wanted], Any]]) -> Iterator[tuple[Any, Any]]:
    for group, held in filled:
        for each in group:
            key, stored, codec, device, box = each.key, each.stored, each.codec, each.device, each.box
            strides = None if box else stored.strides
            if stored.view and not box:
                offset = stored.chunks[0].offset - stored.view.offset
                yield key, codec.view(stored, held, offset, strides, device)
                continue
            array = codec.view(stored, held, 0, None, "cpu") if isinstance(held, SharedMemory) else held
            is_ready = strides is None and device == "cpu"
            yield key, array if is_ready else codec.arranged(array, strides, device)
