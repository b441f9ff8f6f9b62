"""Tracebacks that end at the user's line."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

from recordable.errors import RecordableError

P = ParamSpec("P")
T = TypeVar("T")


def is_internal(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("recordable", "stores", "contextlib")


def short_traceback(function: Callable[P, T]) -> Callable[P, T]:
    """For a public function: leave our frames out of the errors that it means to raise, unless under `-X dev`."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if not sys.flags.dev_mode:
                _shorten(error)
            raise

    return call


def _shorten(error: BaseException | None) -> None:
    """A bug keeps all its frames, also where it is the cause of one of our errors."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (entries := list(_entries(error.__traceback__))) and _is_meant(error, entries[-1]):
            kept = None
            for entry in reversed(entries):
                if not is_internal(entry.tb_frame):
                    kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
            error.__traceback__ = kept
        error = error.__cause__ or error.__context__


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry:
        yield entry
        entry = entry.tb_next


def _is_meant(error: BaseException, origin: TracebackType) -> bool:
    """A `TypeError`, say, refuses an argument if the call itself or a `raise` of ours made it. Else it is a bug."""
    frame, offset = origin.tb_frame, origin.tb_lasti
    is_raised = is_internal(frame) and frame.f_code.co_code[offset] == dis.opmap["RAISE_VARARGS"]
    return isinstance(error, RecordableError | OSError) or is_raised or frame.f_globals is globals()
