"""Time several ways of doing one thing, so that the machine treats them all alike."""

from __future__ import annotations

import gc
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_TOUCHED_BYTES = 2 << 30
_LONGEST_SECONDS = 25


@dataclass(frozen=True)
class Trial:
    """Only `work` is timed. `after` gets its result, to check it."""

    work: Callable[[], Any]
    before: Callable[[], object] = lambda: None
    after: Callable[[Any], object] = lambda result: None


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        low, middle, high = (f"{1000 * each:,.{int(self.median < 0.02)}f}" for each in self.spread)
        return f"{middle} ({low}-{high})" if len(self.seconds) > 1 else middle

    @property
    def spread(self) -> tuple[float, float, float]:
        return min(self.seconds), self.median, max(self.seconds)


def race(trials: Mapping[str, Trial], rounds: int = 5, *, warm_up: bool = True) -> dict[str, Timing]:
    """Run each trial once a round, in an order that turns around each time.

    A trial that has been timed for 25 s in all takes no further round.
    """
    timings = {name: Timing([]) for name in trials}
    for number in range(-warm_up, rounds):
        for name in reversed(list(trials)) if number % 2 else trials:
            if sum(timings[name].seconds) >= _LONGEST_SECONDS:
                continue
            seconds = _timed(trials[name])
            if number >= 0:
                timings[name].seconds.append(seconds)
    return timings


def _timed(trial: Trial) -> float:
    trial.before()
    settle()
    started = time.perf_counter()
    result = trial.work()
    seconds = time.perf_counter() - started
    trial.after(result)
    return seconds


def settle() -> None:
    """Finish earlier writes, and get memory ready."""
    gc.collect()
    os.sync()
    touch(_TOUCHED_BYTES)


def touch(size: int) -> None:
    """A virtual machine's host takes back memory that lies unused, and is slow to give it again."""
    available = int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    np.ones(min(size, available * 9 // 10), np.uint8)


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def fsync(path: Path) -> None:
    for each in (*files_in(path), path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    """Take files out of the page cache."""
    for file in files_in(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    buffer = bytearray(8 << 20)
    for file in files_in(path):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def memory(field: str) -> int:
    """VmRSS is what this process holds now, and VmHWM the most that it has held."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def reset_peak() -> Callable[[], int]:
    """Return a function that tells how far this process's resident memory has risen since, at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    return lambda: memory("VmHWM") - before


def extra_memory(work: Callable[[], object]) -> int:
    gc.collect()
    growth = reset_peak()
    work()
    return growth()
