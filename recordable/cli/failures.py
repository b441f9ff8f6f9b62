"""Errors and warnings as one message on standard error, and the exit code that goes with each."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from recordable.cli import screen
from recordable.errors import CorruptError, RecordableError, message_of
from recordable.outline.literals import printable

FOUND = 1
"""Damage, or a difference."""

FAILED = 2
"""The command could not do its job: wrong use, a missing path, or a store that does not answer."""

_KEYWORD = re.compile(r"`(at|dtype|replace)(?:=True)?`")
"""How a remedy names a keyword that the commands have as a flag."""


def reported(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: object) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain("Warning", str(message))
                command(**arguments)
        except (typer.Exit, BrokenPipeError):
            raise
        except Exception as error:  # Also a class's own code, or a file system's, can fail in any way.
            complain("Error", _message(error))
            raise typer.Exit(FOUND if isinstance(error, CorruptError) else FAILED) from None

    return run


def _message(error: Exception) -> str:
    if isinstance(error, RecordableError):
        message, remedy = message_of(error, _as_flags), error.remedy or ""
        return message.replace(remedy, _KEYWORD.sub(r"--\1", remedy))
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"


def _as_flags(keyword: str, value: Any) -> str:
    flag = "--" + keyword.replace("_", "-")
    return flag if value is True else " ".join(f"{flag} {each}" for each in value)


def complain(severity: str, message: str) -> None:
    # Indenting keeps a stored line break from starting what looks like a message of its own.
    for line in f"{severity}: {message}".replace("\n", "\n  ").split("\n"):
        print(*screen.wrapped(printable(line), screen.width(sys.stderr), indent=2), sep="\n", file=sys.stderr)
