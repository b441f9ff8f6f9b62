"""The errors that the library raises. Each says what failed, where, and what to do next."""

from __future__ import annotations


class RecordableError(Exception):
    """The base of every error below."""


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
