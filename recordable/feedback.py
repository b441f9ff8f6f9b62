"""What the library tells a person while it works: warnings, log lines and progress bars."""

from __future__ import annotations

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from recordable import settings

_PACKAGE = os.path.dirname(__file__) + os.sep
_BIG_ENOUGH_FOR_A_BAR = 256 << 20


def warn(message: str) -> None:
    """Warn, blaming the nearest line of the user's code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def log(message: str) -> None:
    """Importing loguru is slow, and a program that has not done so cannot have enabled the log."""
    if "loguru" in sys.modules:
        _logger().opt(depth=1).info("{}", message)


@functools.cache
def _logger() -> Any:
    """Disabled, unless the user has already chosen. loguru has no public way to tell whether they have."""
    from loguru import logger

    choices = getattr(getattr(logger, "_core", None), "activation_list", ())
    if ("recordable.", True) not in choices:
        logger.disable("recordable")
    return logger


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes, on a bar if someone is watching and waiting."""
    if not (
        total >= _BIG_ENOUGH_FOR_A_BAR
        and settings.current().progress
        and threading.current_thread() is threading.main_thread()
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
