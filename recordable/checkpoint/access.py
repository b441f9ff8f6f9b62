"""The border with `stores`: a user's `where` goes in, and its failures come out as this library's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from recordable import settings
from recordable.errors import RecordableError, StorageError
from stores import Location, locate


def location_of(where: settings.Where | Location) -> Location:
    return locate(where, settings.current().storage_options)


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Report the store's failures as ours. `action` completes "Could not ..."."""
    try:
        yield
    except RecordableError:
        raise
    except (OSError, EOFError) as error:
        failure = StorageError(f"Could not {action}: {error}. Fix the cause and try again.")
        failure.errno = getattr(error, "errno", None)
        raise failure from error
