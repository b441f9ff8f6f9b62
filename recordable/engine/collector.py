"""Python's cycle collector, which would double the time of a call that makes many small objects and keeps them."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()
"""The thread that has switched it off, if one of ours has."""


@contextmanager
def uncollected() -> Iterator[None]:
    pauses = gc.isenabled()
    try:
        if pauses:
            _pause()
        yield
    finally:
        if pauses:
            _resume()


@contextmanager
def collected() -> Iterator[None]:
    """Inside `uncollected`, around a user's `save` or `load`, which may take long and leave much garbage."""
    resumes = threading.get_ident() in _pausing
    try:
        if resumes:
            _resume()
        yield
    finally:
        if resumes:
            _pause()


def _pause() -> None:
    _pausing.add(threading.get_ident())
    gc.disable()


def _resume() -> None:
    gc.enable()
    _pausing.discard(threading.get_ident())


def _resume_in_child() -> None:
    """A loader may start its workers while it is saved or restored, and they never leave that call."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
