"""Lay out the bytes of tensors and arrays in safetensors files, without copying them."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from recordable.checkpoint.plan import File, Part
from recordable.checkpoint.records import Tagged
from recordable.engine.drafts import Draft
from recordable.engine.memory import is_modest, memory_at, reach

FILE_BYTES = 64 << 20
"""The size of a tensor file, unless one tensor alone is larger."""

_FILE_ENTRIES = 50_000  # Keeps a header far below the 100 MB that safetensors accepts.
_HEADER_ALIGNMENT = 64
_MOST_COMPARED = 512


@dataclass(slots=True, eq=False)
class Array:
    """A tensor, a NumPy array or any other typed run of bytes that a node needs stored."""

    node: Tagged
    draft: Draft
    """The record that holds the node."""
    name: str
    dtype: str | None
    """As safetensors calls it; None for a type that it lacks."""
    shape: Sequence[int]
    itemsize: int
    data: Part
    """The elements in row-major order."""
    address: int = 0
    """Of the first element, if other arrays could overlap this one."""
    strides: Sequence[int] | None = None
    """In bytes; None for row-major order."""
    device: str = "cpu"
    memory: Callable[[int, int], Part] | None = None
    """Off the CPU: the bytes at an address."""
    is_frozen: bool | None = None
    """For a parameter, whether training leaves it alone."""
    home: Draft | None = None
    """The record whose module has this array in its `state_dict`, under `name`."""

    def bounds(self) -> tuple[int, int]:
        if self.strides is None:
            return self.address, self.address + self.data.nbytes
        low, high = reach(self.shape, self.strides, self.itemsize)
        return self.address + low, self.address + high


@dataclass(slots=True)
class _Entry:
    """One tensor of a safetensors file, and the arrays that lie in it."""

    lead: Array
    dtype: str
    shape: Sequence[int]
    alignment: int
    data: Part
    views: Sequence[Array] = ()
    address: int = 0


def lay_out(arrays: Iterable[Array]) -> list[File]:
    """Plan the tensor files, and tell each array's node where its bytes will be."""
    by_record: dict[Draft, list[_Entry]] = {}
    for entry in _entries(list(arrays)):
        by_record.setdefault(entry.lead.home or entry.lead.draft, []).append(entry)
    files = []
    for draft, entries in by_record.items():
        _name_uniquely(entries)
        for number, group in enumerate(_grouped(entries)):
            files.append(_file(draft.path_of(f"{draft.tensor_stem}-{number:03d}.safetensors"), group))
    return files


def _entries(arrays: list[Array]) -> Iterator[_Entry]:
    """Arrays that overlap in memory share an entry, and so overlap again when loaded."""
    group_of = {array: group for group in overlapping(arrays) for array in group}
    for array in arrays:
        group = group_of.get(array)
        if group is None:
            yield _alone(array)
        elif array is group[0]:
            yield _together(group)


def overlapping(arrays: list[Array]) -> Iterator[list[Array]]:
    """The groups of arrays that share memory."""
    placed = [(a.device, *a.bounds(), index) for index, a in enumerate(arrays) if a.address and a.data.nbytes]
    runs: list[list[int]] = []
    last_device, last_end = "", 0
    for device, start, end, index in sorted(placed):
        if device != last_device or start >= last_end:
            runs.append([])
            last_device, last_end = device, end
        runs[-1].append(index)
        last_end = max(last_end, end)
    for run in runs:
        if len(run) > 1 or 0 in (arrays[run[0]].strides or ()):
            group = [arrays[index] for index in sorted(run)]
            if not _merely_interleaved(group):
                yield group


def _span(group: Sequence[Array]) -> tuple[int, int]:
    starts, ends = zip(*(array.bounds() for array in group), strict=True)
    return min(starts), max(ends)


def _merely_interleaved(group: list[Array]) -> bool:
    """Two columns of a huge matrix share no element, and must not drag the matrix along."""
    start, end = _span(group)
    if is_modest(end - start, sum(array.data.nbytes for array in group)) or len(group) > _MOST_COMPARED:
        return False
    from types import SimpleNamespace

    import numpy as np

    def outline(array: Array) -> np.ndarray:  # Only its addresses are used, never its elements.
        interface = {"shape": tuple(array.shape), "typestr": f"|V{array.itemsize}", "version": 3}
        interface |= {"data": (array.address, True), "strides": array.strides and tuple(array.strides)}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return not any(np.shares_memory(a, b) for a, b in itertools.combinations(map(outline, group), 2))


def _alone(array: Array) -> _Entry:
    if array.strides is not None:
        array.node["strides"] = _strides_on_loading(array, array.strides)
    if array.dtype is None:
        return _Entry(array, "U8", [array.data.nbytes], math.gcd(array.itemsize, 16), array.data)
    return _Entry(array, array.dtype, array.shape, array.itemsize, array.data)


def _strides_on_loading(array: Array, strides: Sequence[int]) -> list[int]:
    start, end = array.bounds()
    if is_modest(end - start, array.data.nbytes):
        return list(strides)
    dense, step = list(strides), array.itemsize
    for axis in sorted(range(len(dense)), key=lambda axis: abs(strides[axis])):
        dense[axis], step = step, step * array.shape[axis]
    return dense


def _together(group: list[Array]) -> _Entry:
    start, end = _span(group)
    alignment = max(math.gcd(array.itemsize, array.address, 16) for array in group)
    start -= start % alignment
    whole = [array for array in group if array.strides is None and array.bounds() == (start, end)]
    lead = min(whole or group, key=lambda array: array.home is None)
    if whole and lead.dtype:
        return _Entry(lead, lead.dtype, lead.shape, alignment, lead.data, group, start)
    data = lead.memory(start, end - start) if lead.memory else memory_at(start, end - start, group)
    lead.name += ":storage"
    return _Entry(lead, "U8", [end - start], alignment, data, group, start)


def _name_uniquely(entries: list[_Entry]) -> None:
    """A module's weights have the first claim to their names."""
    taken = {"__metadata__": 1}
    for entry in sorted(entries, key=lambda entry: entry.lead.home is None):
        name = wanted = entry.lead.name[:1000].encode(errors="replace").decode() or "value"
        while name in taken:
            taken[wanted] += 1
            name = f"{wanted}~{taken[wanted]}"
        taken[name] = 1
        entry.lead.name = name


def _grouped(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Split entries into files, so that what stays the same from step to step shares no file with the rest.

    That is frozen parameters, and perhaps any other tensor that makes up much of the record.
    """
    much = max(sum(entry.data.nbytes for entry in entries) // 4, 1 << 20)
    frozen, others, large = [], [], []
    for entry in entries:
        if entry.lead.is_frozen:
            frozen.append(entry)
        elif entry.lead.is_frozen is None and entry.data.nbytes > much:
            large.append([entry])
        else:
            others.append(entry)
    for kind in (frozen, others, *large):
        group: list[_Entry] = []
        size = 0
        for entry in kind:
            if group and (size + entry.data.nbytes > FILE_BYTES or len(group) == _FILE_ENTRIES):
                yield group
                group, size = [], 0
            group.append(entry)
            size += entry.data.nbytes
        if group:
            yield group


def _file(path: str, entries: list[_Entry]) -> File:
    entries.sort(key=lambda entry: -entry.alignment)  # The format allows no padding between tensors.
    offsets = list(itertools.accumulate((entry.data.nbytes for entry in entries), initial=0))
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for entry, start, end in zip(entries, offsets, offsets[1:], strict=False):
        described[entry.lead.name] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": (start, end),
        }
    header = json.dumps(described, separators=(",", ":"), check_circular=False).encode()
    header += b" " * (-(8 + len(header)) % _HEADER_ALIGNMENT)
    header = len(header).to_bytes(8, "little") + header

    for entry, start in zip(entries, offsets, strict=False):
        start += len(header)
        if not entry.views:
            entry.lead.node["at"] = [entry.lead.draft.tensor_file(path), start]
        for view in entry.views:
            view.node["at"] = [view.draft.tensor_file(path), start + view.address - entry.address]
            view.node["span"] = [start, entry.data.nbytes]
            if view.strides is not None:
                view.node["strides"] = list(view.strides)
    parts = [memoryview(header), *(entry.data for entry in entries)]
    return File(path, parts, len(header) + offsets[-1], is_live=True)
