"""The pack stage of a save: lay out the arrays in safetensors files, without copying them, and make the plan."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import SimpleNamespace

from recordable.checkpoint.plan import File, Part, PlacedTensor, Span, WritePlan
from recordable.engine.builder import Array, RecordBuilder
from recordable.engine.elements import runs
from recordable.engine.encoder import TreeEncoder
from recordable.engine.memory import memory_at
from recordable.format.arrays import is_modest, place
from recordable.format.dtypes import BY_NAME
from recordable.format.safetensors import from_stored, header_for
from recordable.names import package_of
from recordable.trust.origins import installed
from recordable.trust.preview import is_off_the_allowlist

FILE_BYTES = 32 << 20
"""The size of a tensor file, unless one tensor alone is larger. More files make more uploads at once."""

_FILE_ENTRIES = 50_000  # Keeps a header far below the 100 MB that safetensors accepts.
_LONGEST_NAME = 1000
_MOST_COMPARED = 512
_COMPLEX_PARTS = {"complex32": "F16", "complex64": "F32", "complex128": "F64", "<c8": "F32", "<c16": "F64"}


@dataclass(slots=True)
class _Slot:
    """One tensor of a safetensors file, and the arrays that lie in it."""

    lead: Array
    dtype: str
    shape: Sequence[int]
    alignment: int
    data: Part
    nbytes: int
    views: Sequence[Array] = ()
    address: int = 0
    elements: str | None = None
    """The dtype of what it holds, where the file has to call that bytes."""


class _Tensors:
    """It holds no array, so that a background save keeps none of the user's tensors alive."""

    def __init__(self, path: str, slots: Sequence[_Slot], start: int) -> None:
        self._path, self._start = path, start
        fields = attrgetter(
            "dtype", "elements", "nbytes", "lead.name", "lead.home", "lead.builder", "lead.is_frozen"
        )
        self._rows = [*map(fields, slots)]

    def spans(self) -> list[Span]:
        spans, end = [], self._start
        for (dtype, elements), rows in itertools.groupby(self._rows, itemgetter(0, 1)):
            start, end = end, end + sum(map(itemgetter(2), rows))
            spans.append(Span(start, end, elements or dtype))
        return spans

    def each(self) -> list[PlacedTensor]:
        placed, end = [], self._start
        for dtype, elements, nbytes, name, home, builder, is_frozen in self._rows:
            start, end = end, end + nbytes
            where = "/".join([*map(str, (home or builder).place), name.removesuffix(":storage")])
            is_parameter = is_frozen is not None
            placed.append(PlacedTensor(start, end, elements or dtype, self._path, name, where, is_parameter))
        return placed


def pack(encoded: TreeEncoder, tensor_files: Iterable[File] | None = None) -> WritePlan:
    """Return the plan for all that was encoded. `tensor_files` are for a caller that has laid out the arrays."""
    files = lay_out(encoded.arrays.values()) if tensor_files is None else list(tensor_files)
    for builder in encoded.builders:
        files += [*builder.files, *builder.description(encoded.folders)]
    context = encoded.context
    used = {*context.packages, *map(package_of, context.classes)}
    packages = {name: installed(name) for name in sorted(used)}
    manifest = dataclasses.replace(
        encoded.manifest,
        empty_folders=[folder for builder in encoded.builders for folder in builder.empty_folders],
        classes=sorted(context.classes),
        packages={name: package for name, package in packages.items() if package},
        unvetted=sorted(filter(is_off_the_allowlist, context.classes)),
        gaps=list(context.gaps),
        pickled=context.pickled,
        external=list(context.external),
    )
    return WritePlan(files, manifest)


def lay_out(arrays: Iterable[Array]) -> list[File]:
    """Plan the tensor files, and tell each array's node where its bytes will be."""
    arrays = list(arrays)
    group_of = {array: group for group in overlapping(arrays) for array in group}
    by_record: defaultdict[RecordBuilder, list[_Slot]] = defaultdict(list)
    for array in arrays:
        # Arrays that overlap in memory share a slot, and so overlap again when loaded.
        if array not in group_of:
            by_record[array.home or array.builder].append(_alone(array))
        elif array is group_of[array][0]:
            slot = _together(group_of[array])
            by_record[slot.lead.home or slot.lead.builder].append(slot)
    files = []
    for builder, slots in by_record.items():
        _name_uniquely(slots)
        for number, group in enumerate(_grouped(slots)):
            files.append(_file(builder.path_of(f"{builder.tensor_stem}-{number:03d}.safetensors"), group))
    return files


def overlapping(arrays: list[Array]) -> Iterator[list[Array]]:
    """The groups of arrays that share memory."""
    placed = [(*a.bounds(), a.device, index) for index, a in enumerate(arrays) if a.address and a.data.nbytes]
    for run in runs(placed):
        if len(run) > 1 or (arrays[run[0]].strides and _repeats_elements(arrays[run[0]])):
            group = [arrays[index] for index in sorted(run)]
            if not _merely_interleaved(group):
                yield group


def _repeats_elements(array: Array) -> bool:
    """As an expanded tensor does, or the windows of an `unfold`."""
    start, end = array.bounds()
    return 0 in (array.strides or ()) or end - start < array.data.nbytes


def _span(group: Sequence[Array]) -> tuple[int, int]:
    starts, ends = zip(*(array.bounds() for array in group), strict=True)
    return min(starts), max(ends)


def _merely_interleaved(group: list[Array]) -> bool:
    """Two columns of a huge matrix share no element, and must not drag the matrix along."""
    start, end = _span(group)
    if is_modest(end - start, sum(array.data.nbytes for array in group)) or len(group) > _MOST_COMPARED:
        return False
    import numpy as np

    def outline(array: Array) -> np.ndarray:  # Only its addresses are used, never its elements.
        interface = {"shape": tuple(array.shape), "typestr": f"|V{array.itemsize}", "version": 3}
        interface |= {"data": (array.address, True), "strides": array.strides and tuple(array.strides)}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return not any(np.shares_memory(a, b) for a, b in itertools.combinations(map(outline, group), 2))


def _alone(array: Array) -> _Slot:
    nbytes = array.data.nbytes
    if typed := from_stored(array.node.get("dtype", "uint8"), array.shape):
        return _Slot(array, *typed, array.itemsize, array.data, nbytes)
    return _Slot(
        array, "U8", [nbytes], math.gcd(array.itemsize, 16), array.data, nbytes, elements=_elements([array])
    )


def _strides_on_loading(array: Array, strides: Sequence[int]) -> list[int]:
    start, end = array.bounds()
    if is_modest(end - start, array.data.nbytes):
        return list(strides)
    dense, step = list(strides), array.itemsize
    for axis in sorted(range(len(dense)), key=lambda axis: abs(strides[axis])):
        dense[axis], step = step, step * array.shape[axis]
    return dense


def _together(group: list[Array]) -> _Slot:
    start, end = _span(group)
    alignment = max(math.gcd(array.itemsize, array.address, 16) for array in group)
    start -= start % alignment
    whole = [array for array in group if array.strides is None and array.bounds() == (start, end)]
    lead = min(whole or group, key=lambda array: array.home is None)
    if whole and (typed := from_stored(lead.node.get("dtype", "uint8"), lead.shape)):
        return _Slot(lead, *typed, alignment, lead.data, end - start, group, start)
    data = lead.memory(start, end - start) if lead.memory else memory_at(start, end - start, group)
    lead.name += ":storage"
    return _Slot(lead, "U8", [end - start], alignment, data, end - start, group, start, _elements(group))


def _elements(group: Sequence[Array]) -> str | None:
    """The one dtype, as safetensors calls it, of the numbers in these arrays, if there is one."""
    names = (str(array.node.get("dtype")) for array in group)
    codes = {_COMPLEX_PARTS.get(name) or (name in BY_NAME and BY_NAME[name].code) for name in names}
    return (codes.pop() or None) if len(codes) == 1 else None


def _name_uniquely(slots: list[_Slot]) -> None:
    """A module's weights have the first claim to their names."""
    taken = {"__metadata__": 1}
    names = {slot.lead.name for slot in slots} - {"", *taken}
    if len(names) == len(slots) and max(map(len, names)) <= _LONGEST_NAME and "".join(names).isascii():
        return
    for slot in sorted(slots, key=lambda slot: slot.lead.home is None):
        name = wanted = slot.lead.name[:_LONGEST_NAME].encode(errors="replace").decode() or "value"
        while name in taken:
            taken[wanted] += 1
            name = f"{wanted}~{taken[wanted]}"
        taken[name] = 1
        slot.lead.name = name


def _grouped(slots: list[_Slot]) -> Iterator[list[_Slot]]:
    """Split slots into files, so that what stays the same from step to step shares no file with the rest.

    That is frozen parameters, and perhaps any other tensor that makes up much of the record.
    """
    much = max(sum(slot.nbytes for slot in slots) // 4, 1 << 20)
    frozen, others, large = [], [], []
    for slot in slots:
        if slot.lead.is_frozen:
            frozen.append(slot)
        elif slot.lead.is_frozen is None and slot.nbytes > much:
            large.append([slot])
        else:
            others.append(slot)
    for kind in (frozen, others, *large):
        group: list[_Slot] = []
        size = 0
        for slot in kind:
            if group and (size + slot.nbytes > FILE_BYTES or len(group) == _FILE_ENTRIES):
                yield group
                group, size = [], 0
            group.append(slot)
            size += slot.nbytes
        if group:
            yield group


def _file(path: str, slots: list[_Slot]) -> File:
    slots.sort(key=attrgetter("alignment"), reverse=True)  # The format allows no padding between tensors.
    header = header_for((slot.lead.name, slot.dtype, slot.shape, slot.nbytes) for slot in slots)
    start = len(header)
    for slot in slots:
        if not slot.views:
            lead = slot.lead
            strides = lead.strides and _strides_on_loading(lead, lead.strides)
            place(lead.node, lead.builder.tensor_file(path), start, strides)
        for view in slot.views:
            offset = start + view.address - slot.address
            place(view.node, view.builder.tensor_file(path), offset, view.strides, (start, slot.nbytes))
        start += slot.nbytes
    parts = [memoryview(header), *map(attrgetter("data"), slots)]
    return File(path, parts, start, is_live=True, tensors=_Tensors(path, slots, len(header)))
