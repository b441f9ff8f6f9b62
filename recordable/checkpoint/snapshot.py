"""Detach a plan from the user's memory, so that it can be written while they go on changing it."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import replace

from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import WritePlan
from stores.pages import aligned_buffer

_THREADS = min(os.cpu_count() or 1, 8)
_ALIGNMENT = 4096


class Snapshots:
    """One buffer, used over and over: touching new memory costs more than the copy itself.

    A snapshot owns the buffer until it is given back. One that never is, as after a Ctrl-C, takes the buffer with
    it, so no later snapshot can change what a thread may still be reading.
    """

    def __init__(self) -> None:
        self._spare: dict[None, memoryview] = {}

    def give_back(self, buffer: memoryview) -> None:
        self._spare[None] = buffer

    def take(self, plan: WritePlan) -> tuple[WritePlan, memoryview]:
        """Return a plan of the same files, and the buffer that they lie in."""
        live = [file for file in plan.files if file.is_live and file.size]
        needed = sum(file.size + _ALIGNMENT for file in live)
        if needed > len(buffer := self._spare.pop(None, memoryview(b""))):
            buffer = aligned_buffer(needed + needed // 8)  # Pages that are never touched cost nothing.
        copies, start = {}, 0
        for file in live:
            copies[file.path] = buffer[start : start + file.size]
            start += file.size + -file.size % _ALIGNMENT
        largest_first = sorted(live, key=lambda file: -file.size)
        in_parallel(lambda file: deque(file.chunks(copies[file.path]), maxlen=0), largest_first, _THREADS)
        files = [
            replace(f, parts=[copies[f.path]], is_live=False) if f.path in copies else f for f in plan.files
        ]
        return WritePlan(files, plan.manifest), buffer
