"""Small immutable types of other libraries, such as timestamps and dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recordable.codecs.python.registered import Converter
from recordable.engine.codec import Folder
from recordable.engine.registry import add


class _Value(Converter):
    takes_subclasses = True
    has_identity = False

    def __init__(
        self, tag: str, types: tuple[type, ...], write: Callable[[Any], Any], read: Callable[[Any], Any]
    ) -> None:
        self.tag, self.types, self._write, self._read = tag, types, write, read

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        return self._write(obj)

    def from_data(self, data: Any, version: int) -> Any:
        return self._read(data)


def value(tag: str, *types: type, write: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    """Support a small type and its subclasses as plain data, with no folder and no identity."""
    add(_Value(tag, types, write, read))
