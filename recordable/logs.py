"""Warnings and log lines."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from recordable.tracebacks import is_internal

_held: ContextVar[list[str] | None] = ContextVar("held warnings", default=None)


def warn(message: str) -> None:
    """Warn, blaming the nearest line of the user's code."""
    if (held := _held.get()) is not None:
        held.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and is_internal(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def held_warnings(messages: list[str] | None) -> Iterator[None]:
    """Collect them instead, so that one that the program turns into an error cuts no work short. None undoes it."""
    token = _held.set(messages)
    try:
        yield
    finally:
        _held.reset(token)


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """The first ten, for a warning."""
    return separator.join(items[:10]) + (f" and {len(items) - 10} more" if len(items) > 10 else "")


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
