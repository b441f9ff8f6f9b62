"""What several integrations need besides `Converter`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from recordable.checkpoint.records import Tagged
from recordable.codecs.python.registered import Converter
from recordable.engine.codec import Folder, Unstorable, add
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.errors import RebuildError
from recordable.names import package_of


def needed_to_save(module: str, extra: str, encoder: Encoder) -> None:
    """For a package that a family needs besides its own: import it, and put its version in the manifest."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        reason = f"storing it needs {package_of(module)}, which comes with the extra `recordable[{extra}]`"
        raise Unstorable(reason, is_essential=True) from error
    encoder.job.packages.add(package_of(module))


def needed_to_load(module: str, node: Tagged, decoder: Decoder) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        saved = decoder.source.packages.get(package_of(module))
        needed = f"{saved.distribution} (it was saved with {saved.version})" if saved else package_of(module)
        raise RebuildError(f"Cannot load {node['$in'].path}: {error}. Install {needed}.") from error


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
