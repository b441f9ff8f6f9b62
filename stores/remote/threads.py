"""Which file systems can serve several threads at once.

fsspec promises nothing, and many share one connection, one open archive or one cache file. A race there
gives wrong bytes rather than an error, so only the kinds that are known to be safe get several threads.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from stores.remote.driver import Address

_SAFE = (ArrowFSWrapper, LocalFileSystem, MemoryFileSystem)
_locks: dict[tuple[int, int], threading.RLock] = {}


def is_thread_safe(address: Address) -> bool:
    """An async file system is, since it does all its work on the thread of its event loop."""
    classes = [*map(fsspec.get_filesystem_class, address.schemes), *_wrapped(address.options)]
    return all(cls.async_impl or issubclass(cls, _SAFE) for cls in classes)


def lock_of(fs: Any) -> threading.RLock:
    """One for each innermost instance, since several stores, and several wrappers, may share that."""
    *_, innermost = layers_of(fs)
    return _locks.setdefault((os.getpid(), id(innermost)), threading.RLock())


def layers_of(fs: Any) -> Iterator[Any]:
    """The file system, then each one that it wraps."""
    while isinstance(fs, fsspec.AbstractFileSystem):
        yield fs
        fs = getattr(fs, "fs", None)


def _wrapped(options: Mapping[Any, Any]) -> Iterator[Any]:
    """The classes that a wrapper such as `dir://` is given by its options, rather than by the URL."""
    for name, value in options.items():
        if name == "target_protocol" and value:
            yield fsspec.get_filesystem_class(value)
        elif isinstance(value, fsspec.AbstractFileSystem):
            yield type(value)
            yield from _wrapped({**dict(enumerate(value.storage_args)), **value.storage_options})
        elif isinstance(value, Mapping):
            yield from _wrapped(value)
