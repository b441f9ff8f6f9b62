"""The errors that the library raises. Each says what failed, where, and what to do next."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from stores.remedy import problem_and_remedy

_USERS = "_raised_by_the_users_code"
_NO_MEMORY = ("out of memory", "DefaultCPUAllocator: ")
_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some disk space. An overwrite needs room for both the old and the new checkpoint.",
    errno.EDQUOT: "Free some of your disk quota, or use another disk.",
    errno.EACCES: "Check the permissions of that path and of the folders above it.",
    errno.EROFS: "Use a folder on a file system that can be written to.",
    errno.EMFILE: "Raise the limit on open files, with `ulimit -n`.",
}


class _Consent(NamedTuple):
    remedy: str
    keyword: str
    value: object


class RecordableError(Exception):
    """The base of all errors of this library. Each field is None where it does not apply.

    Args:
        *args: The problem, as for any exception.
        path: The place in the saved state that the error is about, such as "model/head/weight".
        file: The file, folder or URL that it is about.
        remedy: What to do next. The message ends with it.

    Example:
        >>> try:
        ...     recordable.load("memory://nowhere")
        ... except recordable.RecordableError as error:
        ...     error.file, error.remedy
        ('memory://nowhere', 'Check the path.')
    """

    def __init__(
        self, *args: object, path: str | None = None, file: object = None, remedy: str | None = None
    ) -> None:
        self.path, self.file, self.remedy = path, None if file is None else str(file), remedy
        self._problem = " ".join(map(str, args))
        self._consent: _Consent | None = None
        super().__init__(*([_joined(self._problem, remedy)] if remedy else args))


class NotFoundError(RecordableError, FileNotFoundError):
    """There is no such checkpoint, step or entry. It is also a `FileNotFoundError`.

    Example:
        >>> recordable.load("nowhere")
        Traceback (most recent call last):
        recordable.errors.NotFoundError: There is no checkpoint at ...nowhere. Check the path.
    """


class CorruptError(RecordableError):
    """A stored file is missing, damaged or malformed. Only for this error does `Run.resume` take an earlier step.

    Example:
        >>> recordable.loads(recordable.dumps(torch.ones(2))[:-1])
        Traceback (most recent call last):
        recordable.errors.CorruptError: the stream is cut short. ...
    """


class UntrustedError(RecordableError):
    """Loading would import or unpickle something that the caller has not allowed.

    Example:
        >>> import shutil
        >>> recordable.loads(recordable.dumps(shutil.rmtree))
        Traceback (most recent call last):
        recordable.errors.UntrustedError: Loading would run code that you have not trusted: shutil.rmtree. ...
    """


class UnsupportedError(RecordableError):
    """A value cannot be stored, or a checkpoint needs a newer release.

    Example:
        >>> recordable.dumps({"schedule": lambda step: 0.9**step})
        Traceback (most recent call last):
        recordable.errors.UnsupportedError: Cannot store schedule: ...
    """


class RebuildError(RecordableError):
    """The checkpoint is undamaged, but this program cannot turn it into objects. It may lack a class or a package.

    Example:
        >>> class Net(torch.nn.Module):
        ...     pass
        >>> recordable.save(Net(), "exp")
        >>> del Net
        >>> recordable.load("exp")
        Traceback (most recent call last):
        recordable.errors.RebuildError: Cannot import ...Net: ...
    """


class MismatchError(RecordableError):
    """What is stored does not fit the live objects, or the call.

    Example:
        >>> recordable.save({"weight": torch.ones(2)}, "exp")
        >>> recordable.restore({"weight": torch.ones(3)}, "exp")
        Traceback (most recent call last):
        recordable.errors.MismatchError: The checkpoint does not fit the target, which is unchanged:
          weight: stored with shape [2], but the target has [3]
        ...
    """


class StorageError(RecordableError, OSError):
    """The disk, the service or another rank failed. It is also an `OSError`.

    Example:
        >>> open("file", "w").close()
        >>> recordable.save({}, "file/exp")
        Traceback (most recent call last):
        recordable.errors.StorageError: Could not save ...
    """


def problem_of(error: RecordableError) -> str:
    """Return the message without its remedy."""
    return error._problem


def message_of(error: RecordableError, spell: Callable[[str, Any], str]) -> str:
    """Return the whole message, with the keyword that would allow the call spelled another way, such as a flag."""
    if error._consent is None:
        return str(error)
    remedy, keyword, value = error._consent
    return _joined(error._problem, remedy.format(spell(keyword, value)))


def _joined(problem: str, remedy: str) -> str:
    return problem + ("" if problem.endswith("\n") else " ") + remedy


def damaged(file: object, fault: str) -> CorruptError:
    remedy = "Copy the checkpoint again from its source, or use an earlier one."
    return CorruptError(f"{file} {fault}.", file=file, remedy=remedy)


def needs_consent(problem: str, remedy: str, keyword: str, value: object, **place: Any) -> UntrustedError:
    """`remedy` has a `{}` for the keyword that would allow the call."""
    error = UntrustedError(problem, remedy=remedy.format(f"{keyword}={value!r}"), **place)
    error._consent = _Consent(remedy, keyword, value)
    return error


def needs_pickle(problem: str, **place: Any) -> UntrustedError:
    return needs_consent(problem, "If you trust its source, pass {}.", "allow_pickle", True, **place)


def storage_error(action: str, cause: OSError | EOFError) -> StorageError:
    """Return a store's failure as ours. `action` completes "Could not ..."."""
    file = getattr(cause, "filename", None)
    code, (problem, remedy) = getattr(cause, "errno", None), problem_and_remedy(cause)
    remedy = remedy or _REMEDIES.get(code, "Fix the cause and try again.")
    error = StorageError(f"Could not {action}: {problem}.", file=file, remedy=remedy)
    error.errno = code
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
    is_clear = isinstance(error, RecordableError | OSError | Warning) or is_out_of_memory(error)
    return not (is_clear or _USERS in vars(error))


def is_out_of_memory(error: Exception) -> bool:
    """torch has a class for it only on CUDA and XPU. For the CPU, MPS and pinned memory it has just words."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def raise_if_out_of_memory(error: Exception) -> None:
    """For code that takes an exception as an answer. This one says nothing about the state."""
    if is_out_of_memory(error):
        raise error
