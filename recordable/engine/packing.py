"""Lay out the bytes of tensors and arrays in safetensors files, without copying them."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from recordable.checkpoint.plan import File, Part
from recordable.checkpoint.records import Tagged
from recordable.checkpoint.safetensors import header_for
from recordable.engine.drafts import Draft
from recordable.engine.memory import is_modest, memory_at, reach

FILE_BYTES = 32 << 20
"""The size of a tensor file, unless one tensor alone is larger. More files make more uploads at once."""

_FILE_ENTRIES = 50_000  # Keeps a header far below the 100 MB that safetensors accepts.
_LONGEST_NAME = 1000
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
    nbytes: int
    views: Sequence[Array] = ()
    address: int = 0


def lay_out(arrays: Iterable[Array]) -> list[File]:
    """Plan the tensor files, and tell each array's node where its bytes will be."""
    arrays = list(arrays)
    group_of = {array: group for group in overlapping(arrays) for array in group}
    by_record: defaultdict[Draft, list[_Entry]] = defaultdict(list)
    for array in arrays:
        # Arrays that overlap in memory share an entry, and so overlap again when loaded.
        if array not in group_of:
            by_record[array.home or array.draft].append(_alone(array))
        elif array is group_of[array][0]:
            entry = _together(group_of[array])
            by_record[entry.lead.home or entry.lead.draft].append(entry)
    files = []
    for draft, entries in by_record.items():
        _name_uniquely(entries)
        for number, group in enumerate(_grouped(entries)):
            files.append(_file(draft.path_of(f"{draft.tensor_stem}-{number:03d}.safetensors"), group))
    return files


def overlapping(arrays: list[Array]) -> Iterator[list[Array]]:
    """The groups of arrays that share memory."""
    placed = [(*a.bounds(), index, a.device) for index, a in enumerate(arrays) if a.address and a.data.nbytes]
    placed.sort(key=itemgetter(0))
    placed.sort(key=itemgetter(3))
    runs: list[list[int]] = []
    last_device, last_end = "", 0
    for start, end, index, device in placed:
        if start >= last_end or device != last_device:
            runs.append([index])
            last_device, last_end = device, end
        else:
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
    nbytes = array.data.nbytes
    if array.dtype is None:
        return _Entry(array, "U8", [nbytes], math.gcd(array.itemsize, 16), array.data, nbytes)
    return _Entry(array, array.dtype, array.shape, array.itemsize, array.data, nbytes)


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
        return _Entry(lead, lead.dtype, lead.shape, alignment, lead.data, end - start, group, start)
    data = lead.memory(start, end - start) if lead.memory else memory_at(start, end - start, group)
    lead.name += ":storage"
    return _Entry(lead, "U8", [end - start], alignment, data, end - start, group, start)


def _name_uniquely(entries: list[_Entry]) -> None:
    """A module's weights have the first claim to their names."""
    taken = {"__metadata__": 1}
    names = {entry.lead.name for entry in entries} - {"", *taken}
    if len(names) == len(entries) and max(map(len, names)) <= _LONGEST_NAME and "".join(names).isascii():
        return
    for entry in sorted(entries, key=lambda entry: entry.lead.home is None):
        name = wanted = entry.lead.name[:_LONGEST_NAME].encode(errors="replace").decode() or "value"
        while name in taken:
            taken[wanted] += 1
            name = f"{wanted}~{taken[wanted]}"
        taken[name] = 1
        entry.lead.name = name


def _grouped(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Split entries into files, so that what stays the same from step to step shares no file with the rest.

    That is frozen parameters, and perhaps any other tensor that makes up much of the record.
    """
    much = max(sum(entry.nbytes for entry in entries) // 4, 1 << 20)
    frozen, others, large = [], [], []
    for entry in entries:
        if entry.lead.is_frozen:
            frozen.append(entry)
        elif entry.lead.is_frozen is None and entry.nbytes > much:
            large.append([entry])
        else:
            others.append(entry)
    for kind in (frozen, others, *large):
        group: list[_Entry] = []
        size = 0
        for entry in kind:
            if group and (size + entry.nbytes > FILE_BYTES or len(group) == _FILE_ENTRIES):
                yield group
                group, size = [], 0
            group.append(entry)
            size += entry.nbytes
        if group:
            yield group


def _file(path: str, entries: list[_Entry]) -> File:
    entries.sort(key=attrgetter("alignment"), reverse=True)  # The format allows no padding between tensors.
    header = header_for((entry.lead.name, entry.dtype, entry.shape, entry.nbytes) for entry in entries)
    start = len(header)
    for entry in entries:
        if not entry.views:
            entry.lead.node["at"] = [entry.lead.draft.tensor_file(path), start]
        for view in entry.views:
            view.node["at"] = [view.draft.tensor_file(path), start + view.address - entry.address]
            view.node["span"] = [start, entry.nbytes]
            if view.strides is not None:
                view.node["strides"] = list(view.strides)
        start += entry.nbytes
    return File(path, [memoryview(header), *map(attrgetter("data"), entries)], start, is_live=True)
