"""`stores.locate` for the public calls, which raise this library's errors."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import Any

import stores
from recordable.errors import NotFoundError, StorageError
from recordable.settings import Where
from stores import Location
from stores.remedy import problem_and_remedy


class _DeniedError(StorageError, PermissionError):
    pass


_KINDS: dict[int | None, type[NotFoundError | StorageError]] = {
    errno.ENOENT: NotFoundError,
    errno.EACCES: _DeniedError,
}
"""Each is also the built-in class that release 1.0 raised, which a program may catch."""


def locate(where: Where | Location, storage_options: Mapping[str, Any] | None = None) -> Location:
    """A URL fails here if its client is not installed, or if it names an archive that cannot be opened."""
    try:
        return stores.locate(where, storage_options)
    except OSError as cause:
        problem, remedy = problem_and_remedy(cause)
        error = _KINDS.get(cause.errno, StorageError)(f"{problem}.", remedy=remedy)
        error.errno = cause.errno
        raise error from None
