"""The elements of stored tensors and arrays, read without torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recordable.checkpoint.files import Files, Target
from recordable.checkpoint.records import Tagged, too_new
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.feedback import progress
from recordable.outline.items import Item, itemsize

_BATCH = 16 << 20


@dataclass
class Gathered:
    """Elements that are not stored in one row-major run, as a `LazyPart`. In memory only while being read."""

    gather: Callable[[], memoryview]
    nbytes: int
    _elements: memoryview | None = None

    def copy_to(self, target: memoryview, start: int) -> None:
        if self._elements is None:
            self._elements = self.gather()
        target[:] = self._elements[start : start + len(target)]
        if start + len(target) == self.nbytes:
            self._elements = None


def elements_of(node: Tagged, files: Files) -> StoredBytes | Gathered:
    """The bytes of a node that has `at` or `chunks`, in row-major order."""
    if node["$in"].codecs.get(node["$"], 1) > 1:
        raise too_new(node["$in"], node["$"])

    def stored(index: int, offset: int, nbytes: int) -> StoredBytes:
        file = node["$in"].tensor_files[index]
        if not 0 <= offset <= offset + nbytes <= files.size(file):
            raise ValueError(f"an array ends after {file} does")
        return StoredBytes(files, file, offset, nbytes)

    nbytes = math.prod(node["shape"]) * itemsize(node)
    if "chunks" in node:
        parts = [
            stored(index, at, math.prod(sizes) * itemsize(node)) for index, at, _, sizes in node["chunks"]
        ]
        if sum(part.nbytes for part in parts) != nbytes:
            raise ValueError("the chunks of a tensor do not add up to it")
        return Gathered(lambda: _assembled(node, parts), nbytes)
    if "span" in node and "strides" in node:
        span = stored(node["at"][0], *node["span"])
        return Gathered(lambda: _viewed(node, span), nbytes)
    return stored(node["at"][0], node["at"][1], nbytes)


def _viewed(node: Tagged, span: StoredBytes) -> memoryview:
    import numpy as np

    offset = node["at"][1] - span.offset
    view = np.ndarray(node["shape"], f"V{itemsize(node)}", span.read(), offset, node["strides"])
    return memoryview(view.tobytes())


def _assembled(node: Tagged, parts: list[StoredBytes]) -> memoryview:
    """The whole of a tensor of which each rank stored a box."""
    import numpy as np

    whole = np.zeros([*node["shape"], itemsize(node)], np.uint8)
    for (_, _, offsets, sizes), part in zip(node["chunks"], parts, strict=True):
        box = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
        whole[box] = np.frombuffer(part.read(), np.uint8).reshape([*sizes, itemsize(node)])
    return whole.reshape(-1).data


def unequal_tensors(
    pairs: list[tuple[Item, Item]], first: Files, second: Files, measure: bool
) -> dict[Item, float | None]:
    """The first of each pair whose bits differ, with the largest difference if asked to `measure`.

    They are read a batch at a time, so that neither many small tensors nor a huge one cost much.
    """
    unequal: dict[Item, float | None] = {}
    batch: list[tuple[Item, bytearray, bytearray]] = []
    wanted: tuple[dict[str, list[Target]], ...] = ({}, {})

    def request(part: StoredBytes | Gathered, start: int, count: int, side: int) -> bytearray:
        data = bytearray(count)
        if isinstance(part, StoredBytes):
            wanted[side].setdefault(part.path, []).append((part.offset + start, memoryview(data)))
        else:
            part.copy_to(memoryview(data), start)
        return data

    def flush() -> None:
        for files, targets in zip((first, second), wanted, strict=True):
            files.read(targets)
            targets.clear()
        for item, a, b in batch:
            if a != b:
                found = _largest_difference(a, b, item.node.get("dtype")) if measure else None
                so_far = unequal.get(item) or 0.0
                unequal[item] = (
                    found if found is None or not (found < so_far or math.isnan(so_far)) else so_far
                )
        batch.clear()

    parts = [(a, elements_of(a.node, first), elements_of(b.node, second)) for a, b in pairs]
    held = 0
    with progress("Comparing", sum(part.nbytes for _, part, _ in parts)) as advance:
        for item, ours, theirs in parts:
            step = _BATCH + -_BATCH % max(itemsize(item.node), 1)
            for start in range(0, ours.nbytes, step):
                count = min(step, ours.nbytes - start)
                batch.append((item, request(ours, start, count, 0), request(theirs, start, count, 1)))
                if (held := held + count) >= _BATCH:
                    flush()
                    advance(held)
                    held = 0
        flush()
    return unequal


def _largest_difference(first: bytearray, second: bytearray, dtype: Any) -> float | None:
    """Between elements whose bits differ. None for a dtype that NumPy cannot subtract."""
    import numpy as np

    if dtype == "bfloat16":
        a, b = ((np.frombuffer(each, "<u2").astype("<u4") << 16).view("<f4") for each in (first, second))
    elif isinstance(dtype, str) and (dtype in np.sctypeDict or dtype[0] in "<>|"):
        a, b = np.frombuffer(first, dtype), np.frombuffer(second, dtype)
    else:
        return None
    if a.dtype.kind not in "biufc":
        return None
    changed = a.view(f"V{a.itemsize}") != b.view(f"V{a.itemsize}")
    a, b = a[changed], b[changed]
    with np.errstate(all="ignore"):
        if a.dtype.kind in "fc":
            wide = np.result_type(a.dtype, np.float64)
            return float(np.abs(a.astype(wide) - b.astype(wide)).max(initial=0))
        # Unsigned subtraction is exact even where the difference overflows the signed type.
        return float((np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).max(initial=0))
