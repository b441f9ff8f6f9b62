"""The source of the user's modules as this process imported them, whatever has become of the files since.

Python keeps no source. So a file is read at the first chance, and again only if its module is reloaded.
"""

from __future__ import annotations

import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from recordable.names import STORED_PACKAGE, package_of
from recordable.provenance.drift import edited_names
from recordable.provenance.source import Source
from recordable.trust.origins import is_own_source


class _Read(NamedTuple):
    source: Source
    spec: object
    """That of the module at the time. A reload makes a new one."""


_NOT_IMPORTED = object()
_files: dict[str, _Read] = {}


def own_file(module: ModuleType | None) -> str | None:
    """The file of a module, if that is the user's own Python source."""
    # Reading an attribute would run a module that is imported lazily.
    fields = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file, package = fields.get("__file__"), package_of(str(fields.get("__name__")))
    if not (isinstance(file, str) and file.endswith(".py")):
        return None
    return file if package.startswith(STORED_PACKAGE) or is_own_source(package, file) else None


def read_own_modules() -> None:
    """Call it when a job starts, since its first save may come hours and several edits later."""
    for module in list(sys.modules.values()):
        if file := own_file(module):
            source_in(file, module)


def source_in(file: str, module: ModuleType | None) -> Source | None:
    """`module` is None for a file that has not been imported, such as one that only a function imports."""
    spec, known = module.__spec__ if module else _NOT_IMPORTED, _files.get(file)
    if known and (known.spec is spec or module is None):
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
    _files[file] = _Read(source, spec)
    return source
