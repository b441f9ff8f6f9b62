"""The source of the user's modules as this process imported them, whatever has become of the files since.

Python keeps no source. So a file is read at the first chance, and again only if its module has picked up an edit.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from recordable.names import STORED_PACKAGE, package_of
from recordable.provenance.drift import edited_names, functions_of
from recordable.provenance.source import Source
from recordable.trust.origins import is_installed, is_own_source

_NOT_IMPORTED = object()


@dataclass(frozen=True)
class _Read:
    """A file's source, and what its module held at the time."""

    source: Source
    spec: object = _NOT_IMPORTED
    definitions: Mapping[str, object] = field(default_factory=dict)
    codes: Mapping[FunctionType, CodeType] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, module: ModuleType) -> _Read:
        fields = _fields(module)
        definitions = {
            name: each
            for name, each in list(fields.items())
            if issubclass(type(each), type | FunctionType)
            and getattr(each, "__module__", None) == fields.get("__name__")
        }
        codes = {each: each.__code__ for obj in definitions.values() for each in functions_of(obj)}
        return cls(source, fields.get("__spec__"), definitions, codes)

    def is_of(self, module: ModuleType) -> bool:
        """A reload makes a new spec. IPython's `%run` defines all anew, and its `%autoreload` swaps bytecode."""
        fields = _fields(module)
        kept = (fields.get(name) is each for name, each in self.definitions.items())
        return (
            self.spec is fields.get("__spec__")
            and (not self.definitions or any(kept))
            and all(function.__code__ is code for function, code in self.codes.items())
        )


_files: dict[str, _Read] = {}


def _fields(module: ModuleType | None) -> Mapping[str, Any]:
    """Reading an attribute would run a module that is imported lazily."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _python_file(module: ModuleType | None) -> str | None:
    file = _fields(module).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") else None


def own_file(module: ModuleType | None) -> str | None:
    """The file of a module, if that is the user's own Python source."""
    file, package = _python_file(module), package_of(str(_fields(module).get("__name__")))
    return file if file and (package.startswith(STORED_PACKAGE) or is_own_source(package, file)) else None


def read_own_modules() -> None:
    """Call it when a job starts, since its first save may come hours and several edits later.

    Installed files are not edited, and to find out whose they all are would take seconds.
    """
    for module in list(sys.modules.values()):
        if (file := _python_file(module)) and not is_installed(Path(file)) and own_file(module):
            source_in(file, module)


def source_in(file: str, module: ModuleType | None) -> Source | None:
    """`module` is None for a file that has not been imported, such as one that only a function imports."""
    known = _files.get(file)
    if known and (module is None or known.is_of(module)):
        return known.source
    if known and module and known.spec is _NOT_IMPORTED and not edited_names(known.source, module):
        source = known.source
    else:
        try:
            source = Source(Path(file).read_bytes())
        except OSError:
            return None
        if known:  # The user is picking up edits, so those of the files that wait for their import count too.
            for other in [name for name, each in _files.items() if each.spec is _NOT_IMPORTED]:
                _files.pop(other, None)
    _files[file] = _Read.of(source, module) if module else _Read(source)
    return source
