"""Read arrays from tensor files into their final memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from recordable.checkpoint.files import Target
from recordable.checkpoint.records import Records, Tagged
from recordable.engine.codec import Codec
from recordable.engine.memory import is_modest, reach

if TYPE_CHECKING:
    from recordable.engine.decoder import Decoder

_STAGED_BYTES = 128 << 20
"""How much is read before it is passed on, where it cannot be read straight into place."""


@dataclass
class Span:
    """Memory that several arrays are views of."""

    memory: memoryview
    owners: dict[str, Any] = field(default_factory=dict)
    """What holds these bytes on each device, for codecs that keep track."""


class ArrayCodec(Codec):
    """A codec whose nodes have a `shape`, and say `at` which place of a tensor file the elements are."""

    allocates_spans = False
    """Whether memory shared with other kinds of array must come from this one."""

    def itemsize(self, node: Tagged) -> int:
        raise NotImplementedError

    def device(self, node: Tagged, decoder: Decoder) -> str:
        return "cpu"

    def allocate(self, node: Tagged, nbytes: int) -> tuple[Any, memoryview]:
        """A new row-major array on the CPU, and its memory."""
        raise NotImplementedError

    def allocate_span(self, nbytes: int) -> Span:
        raise NotImplementedError

    def view(self, node: Tagged, span: Span, offset: int, strides: Sequence[int] | None, device: str) -> Any:
        raise NotImplementedError

    def arranged(self, array: Any, strides: Sequence[int] | None, device: str) -> Any:
        """A copy of a row-major array with these strides, on this device."""
        raise NotImplementedError

    def assemble(self, nodes: Sequence[Tagged], decoder: Decoder) -> Iterable[Any]:
        """The arrays for nodes that list `chunks`, as several ranks write them."""
        raise NotImplementedError


class Request(NamedTuple):
    node: Tagged
    codec: ArrayCodec
    device: str = "cpu"


class Extent(NamedTuple):
    file: str
    offset: int
    nbytes: int


def extent_of(node: Tagged, itemsize: int, records: Records) -> Extent:
    """The bytes that hold an array, once the node's sizes are known to fit the file."""
    try:
        shape, (index, offset), strides = node["shape"], node["at"], node.get("strides")
        for number in (index, offset, *shape):
            if type(number) is not int or not 0 <= number < 1 << 63:
                raise ValueError("a size is not a natural number")
        if strides is not None and not all(type(step) is int and abs(step) < 1 << 63 for step in strides):
            raise ValueError("a stride is not a whole number")
        file, nbytes = node["$in"].tensor_files[index], math.prod(shape) * itemsize
        low, high = (0, nbytes) if strides is None else reach(shape, strides, itemsize)
        if "span" in node:
            start, size = node["span"]
            if type(start) is not int or type(size) is not int or not 0 <= start <= offset + low:
                raise ValueError("a view starts before its storage")
            if offset + high > start + size:
                raise ValueError("a view ends after its storage")
            offset, nbytes = start, size
        elif not is_modest(high - low, nbytes):
            raise ValueError("an array's strides are out of proportion")
        if offset + nbytes > records.files.size(file):
            raise ValueError(f"an array ends after {file} does")
    except (ValueError, LookupError, TypeError) as error:
        raise records.malformed(node["$in"].path, error) from None
    return Extent(file, offset, nbytes)


def unpack(
    requests: Iterable[Request], records: Records, *, mapped: bool = False, transient: bool = False
) -> Iterator[tuple[Tagged, Any]]:
    """Yield each node with its array. If the caller drops `transient` ones, memory stays bounded."""
    files = records.files
    pieces = _pieces(requests, records)
    files.find_all({extent.file for extent, _ in pieces})
    wanted: dict[str, list[Target]] = {}
    filling: list[tuple[Extent, list[Request], Any]] = []
    staged = 0
    for extent, members in pieces:
        node, codec, device = members[0]
        if mapped and extent.nbytes and (whole := files.map(extent.file)):
            held: Any = Span(whole[extent.offset : extent.offset + extent.nbytes])
        elif "span" in node:
            codec = next((each.codec for each in members if each.codec.allocates_spans), codec)
            held = codec.allocate_span(extent.nbytes)
            wanted.setdefault(extent.file, []).append((extent.offset, held.memory))
        else:
            held, memory = codec.allocate(node, extent.nbytes)
            wanted.setdefault(extent.file, []).append((extent.offset, memory))
        filling.append((extent, members, held))
        if transient or device != "cpu" or "strides" in node:
            staged += extent.nbytes
        if staged >= _STAGED_BYTES:
            files.read(wanted)
            yield from _finished(filling)
            wanted, filling, staged = {}, [], 0
    files.read(wanted)
    yield from _finished(filling)


def _pieces(requests: Iterable[Request], records: Records) -> list[tuple[Extent, list[Request]]]:
    """The runs of bytes to read, each with the arrays in it."""
    pieces: list[tuple[Extent, list[Request]]] = []
    spans: dict[Extent, list[Request]] = {}
    totals: Counter[str] = Counter()
    for request in requests:
        extent = extent_of(request.node, request.codec.itemsize(request.node), records)
        members = spans.setdefault(extent, []) if "span" in request.node else []
        members.append(request)
        if len(members) == 1:
            pieces.append((extent, members))
            totals[extent.file] += extent.nbytes
    for file, total in totals.items():
        if total > records.files.size(file):
            raise records.malformed(file, "its records claim more bytes than it has")
    return pieces


def _finished(filled: Iterable[tuple[Extent, list[Request], Any]]) -> Iterator[tuple[Tagged, Any]]:
    for extent, members, held in filled:
        for node, codec, device in members:
            strides, array = node.get("strides"), held
            if "span" in node:
                yield node, codec.view(node, held, node["at"][1] - extent.offset, strides, device)
                continue
            if isinstance(held, Span):
                array = codec.view(node, held, 0, None, "cpu")
            yield (
                node,
                array if strides is None and device == "cpu" else codec.arranged(array, strides, device),
            )
