"""The errors that the library raises. Each says what failed, where, and what to do next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_USERS = "_raised_by_the_users_code"


class RecordableError(Exception):
    """The base of every error below."""

    def __init__(
        self,
        *args: object,
        path: str | None = None,
        file: object = None,
        remedy: str | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        self.path, self.file = path, None if file is None else str(file)
        self._problem, self._remedy, self._keywords = " ".join(map(str, args)), remedy, keywords or {}
        self.remedy = _spelled_remedy(self, _as_keyword)
        super().__init__(*([message_of(self, _as_keyword)] if remedy else args))


class NotFoundError(RecordableError, FileNotFoundError):
    """There is no such checkpoint, step or entry."""


class CorruptError(RecordableError):
    """A stored file is missing, damaged or malformed."""


class UntrustedError(RecordableError):
    """Loading would import or unpickle something that the caller has not allowed."""


class UnsupportedError(RecordableError):
    """A value cannot be stored, or a checkpoint needs a newer release."""


class RebuildError(RecordableError):
    """A sound checkpoint cannot be turned into objects in this program."""


class MismatchError(RecordableError):
    """What is stored does not fit the live objects, or the call."""


class StorageError(RecordableError, OSError):
    """The disk or the service failed."""


def problem_of(error: RecordableError) -> str:
    """Return the message without its remedy."""
    return error._problem


def message_of(error: RecordableError, spell: Callable[[str, Any], str]) -> str:
    """Return the whole message, with the remedy's `{keywords}` as the caller passes them: in Python, or as flags."""
    gap = "" if error._problem.endswith("\n") else " "
    return error._problem + (f"{gap}{_spelled_remedy(error, spell)}" if error._remedy else "")


def _spelled_remedy(error: RecordableError, spell: Callable[[str, Any], str]) -> str | None:
    if not (error._remedy and error._keywords):
        return error._remedy
    return error._remedy.replace("{keywords}", " ".join(spell(*each) for each in error._keywords.items()))


def _as_keyword(name: str, value: object) -> str:
    return f"{name}={value!r}"


def damaged(file: object, fault: str) -> CorruptError:
    return CorruptError(
        f"{file} {fault}.",
        file=file,
        remedy="Copy the checkpoint again from its source, or use an earlier one.",
    )


def needs_pickle(problem: str, **place: Any) -> UntrustedError:
    remedy = "If you trust its source, pass {keywords}."
    return UntrustedError(problem, remedy=remedy, keywords={"allow_pickle": True}, **place)


def storage_error(action: str, cause: OSError | EOFError) -> StorageError:
    """Return a store's failure as ours. `action` completes "Could not ..."."""
    error = StorageError(
        f"Could not {action}: {cause}.",
        file=getattr(cause, "filename", None),
        remedy="Fix the cause and try again.",
    )
    error.errno = getattr(cause, "errno", None)
    return error


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    try:
        yield
    except RecordableError:
        raise
    except (OSError, EOFError) as error:
        raise storage_error(action, error) from error


def mark_as_users(error: Exception) -> None:
    """Let an exception from a `save` or `load` that the user wrote reach them unchanged."""
    vars(error)[_USERS] = True


def is_unexpected(error: Exception) -> bool:
    """Whether an exception has to be turned into one of ours, which names what was being saved or read."""
    return not (isinstance(error, RecordableError | OSError | MemoryError | Warning) or _USERS in vars(error))
