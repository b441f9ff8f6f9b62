"""The read phase of a restore: overwrite the elements of live tensors and arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from recordable.engine.codec import Upload
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import CopyInto
from recordable.engine.registry import codec_for, codec_named
from recordable.engine.unpack import MOST_REQUESTS, Uploads, Wanted, unpack


def fill(copies: Sequence[CopyInto], matcher: TreeMatcher) -> None:
    """Fill tensors and arrays: straight into their memory where that is possible, else through a bounded buffer."""
    for start in range(0, len(copies), MOST_REQUESTS):
        _fill(copies[start : start + MOST_REQUESTS], matcher)


def wanted_by(copy: CopyInto) -> Wanted:
    return Wanted(copy, copy.node.array, codec_named(copy.node.tag), box=copy.box)  # type: ignore[arg-type]


def _fill(copies: Sequence[CopyInto], matcher: TreeMatcher) -> None:
    checkpoint, staged, built = matcher.context.checkpoint, [], []
    opened: list[tuple[int, memoryview, Wanted]] = []
    uploads = Uploads()
    for copy in copies:
        codec: Any = codec_for(type(copy.live))
        if (stored := copy.node.array) is None:
            built.append((copy, codec))
            continue
        wanted = wanted_by(copy)
        if memory := codec.open_memory(copy.live, stored):
            opened.append((memory[0], memory[1], wanted))
        elif (target := codec.upload_target(copy.live)) is not None:
            uploads.add(codec, Upload(stored, target, copy.box))
        else:
            staged.append(wanted)
    requests, end = [], 0
    for address, memory, wanted in sorted(opened, key=lambda each: each[0]):
        # Of live arrays that overlap only one is read in place, or each would spoil the other's checksum.
        if address < end:
            staged.append(wanted)
        else:
            requests.append((wanted.stored, memory, wanted.box))
            end = address + len(memory)
    checkpoint.read(requests)
    uploads.run(checkpoint)
    for copy, array in unpack(staged, checkpoint, transient=True) if staged else ():
        codec = codec_for(type(copy.live))
        codec.copy_into(copy.live, array)
    for copy, codec in built:
        whole = matcher.stored.decode(copy.node)
        codec.copy_into(copy.live, whole[copy.box.slices] if copy.box else whole)
