"""Bring stored arrays into live ones: straight into their memory where that is possible."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from recordable.checkpoint.files import Target
from recordable.checkpoint.records import Tagged
from recordable.engine.codec import codec_named
from recordable.engine.decoder import Decoder
from recordable.engine.unpacking import ArrayCodec, Request, extent_of, unpack

TIED_BUT_DIFFERENT = "tied to another tensor or array in the target, but stored with other values"


class Fill(NamedTuple):
    node: Tagged
    assign: Callable[[Any], object]
    """Copies a loaded array into the live one."""
    memory: memoryview | None = None
    """The live array's bytes, if they are laid out as the stored ones are."""
    address: int = 0


class Fills:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._records = decoder, decoder.records
        self._fills: list[Fill] = []
        self._sources: dict[Hashable, Tagged] = {}
        self._calls: list[Callable[[], object]] = []
        self._direct: dict[str, list[Target]] = {}
        self._staged: dict[int, tuple[Request, list[Fill]]] = {}
        self._built: list[Fill] = []

    def add(self, fill: Fill) -> None:
        self._fills.append(fill)

    def source_of(self, live: object, node: Tagged, elements: Hashable = None) -> Tagged:
        """The first node that was meant for this live array, or for any with the same `elements`."""
        return self._sources.setdefault(elements or id(live), node)

    def before_running(self, call: Callable[[], object]) -> None:
        self._calls.append(call)

    def prepare(self) -> None:
        """Choose each array's way, and meet every failure that can be met without changing one."""
        files, end = set(), 0
        for fill in sorted(self._fills, key=lambda fill: fill.address):
            codec = codec_named(fill.node["$"])
            if not isinstance(codec, ArrayCodec) or "at" not in fill.node:
                self._built.append(fill)
                continue
            file = extent_of(fill.node, codec.itemsize(fill.node), self._records).file
            files.add(file)
            # Of live arrays that overlap only one is read in place, or each would spoil the other's checksum.
            if fill.memory is not None and "strides" not in fill.node and fill.address >= end:
                self._direct.setdefault(file, []).append((fill.node["at"][1], fill.memory))
                end = fill.address + len(fill.memory)
            else:
                self._staged.setdefault(id(fill.node), (Request(fill.node, codec), []))[1].append(fill)
        self._records.files.find_all(files)
        self._decoder.load([fill.node for fill in self._built])

    def run(self) -> None:
        for call in self._calls:
            call()
        self._records.files.read(self._direct)
        requests = [request for request, _ in self._staged.values()]
        for node, array in unpack(requests, self._records, transient=True):
            for fill in self._staged[id(node)][1]:
                fill.assign(array)
        for fill in self._built:
            fill.assign(self._decoder.decode(fill.node))
