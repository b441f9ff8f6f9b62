"""Catch the calls that a habit from `torch.save` or `pickle` gets wrong."""

from __future__ import annotations

import os
from collections.abc import Callable

from stores import Location


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Location) or hasattr(value, "storage_options")


def check_order(usage: str, value: object, place: object, is_place: Callable[[object], bool]) -> None:
    """For a call that takes a value, and the path, file or step that it goes to or comes from."""
    if not is_place(place) and is_place(value):
        raise TypeError(f"The arguments are the wrong way round. Call `{usage}`.")


def refuse_open_file(where: object, call: str, instead: str) -> None:
    if not is_path(where) and (hasattr(where, "read") or hasattr(where, "write")):
        raise TypeError(f"`{call}` takes the path or URL of a folder. For an open file, use `{instead}`.")
