"""Detach a plan from the user's memory, so that it can be written while they go on changing it."""

from __future__ import annotations

import os
from collections import deque

from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import File, WritePlan
from stores.pages import aligned_buffer

_THREADS = min(os.cpu_count() or 1, 8)
_ALIGNMENT = 4096


class Snapshots:
    """One buffer, used over and over: touching new memory costs more than the copy itself."""

    def __init__(self) -> None:
        self._buffer = memoryview(b"")

    def take(self, plan: WritePlan) -> WritePlan:
        """A plan of the same files, valid until the next is taken."""
        live = [file for file in plan.files if file.is_live and file.size]
        needed = sum(file.size + _ALIGNMENT for file in live)
        if needed > len(self._buffer):
            self._buffer = aligned_buffer(needed + needed // 8)  # Pages that are never touched cost nothing.
        copies, start = {}, 0
        for file in live:
            copies[file.path] = self._buffer[start : start + file.size]
            start += file.size + -file.size % _ALIGNMENT
        largest_first = sorted(live, key=lambda file: -file.size)
        in_parallel(lambda file: deque(file.chunks(copies[file.path]), maxlen=0), largest_first, _THREADS)
        files = [File(f.path, [copies[f.path]], f.size) if f.path in copies else f for f in plan.files]
        return WritePlan(files, plan.manifest)
