"""Progress bars for long transfers."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from recordable.settings import resolve

T = TypeVar("T")

SMALLEST_SHOWN = 256 << 20

_stand_in = threading.local()


def as_if_here(work: Callable[[], T]) -> Callable[[], T]:
    """Let a call on a thread of its own show the bars that it would on this one, which waits for it."""
    is_watched = _is_watched()

    def call() -> T:
        _stand_in.is_watched = is_watched
        return work()

    return call


def _is_watched() -> bool:
    return threading.current_thread() is threading.main_thread() or getattr(_stand_in, "is_watched", False)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes, on a bar if someone is watching and waiting."""
    if not (
        total >= SMALLEST_SHOWN
        and resolve().progress
        and _is_watched()
        and sys.stderr is not None
        and sys.stderr.isatty()
    ):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda size: bar.advance(task, size)
