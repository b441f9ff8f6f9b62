"""Errors and warnings as one message on standard error, and the exit code that goes with each."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections.abc import Callable

import typer

from recordable.errors import CorruptError, RecordableError
from recordable.outline.literals import printable

FOUND = 1
"""Damage, or a difference."""

FAILED = 2
"""The command could not do its job: wrong use, a missing path, or a store that does not answer."""

_AS_OPTIONS = {
    r"allow_pickle=True": lambda _: "--allow-pickle",
    r"trusted=\[(.*?)\]": lambda match: " ".join(
        f"--trusted {name}" for name in re.findall("'(.*?)'", match[1])
    ),
}


def reported(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: object) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain("Warning", str(message))
                command(**arguments)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as error:  # Also a class's own code, or a file system's, can fail in any way.
            is_explained = isinstance(error, RecordableError | ValueError)
            complain("Error", str(error) if is_explained else f"{type(error).__name__}: {error}")
            raise typer.Exit(FOUND if isinstance(error, CorruptError) else FAILED) from None

    return run


def complain(severity: str, message: str) -> None:
    for keyword, option in _AS_OPTIONS.items():
        message = re.sub(keyword, option, message)
    # Indenting keeps a stored line break from starting what looks like a message of its own.
    print(f"{severity}:", "\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)
