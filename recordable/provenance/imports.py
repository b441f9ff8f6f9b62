"""Follow the imports of the user's modules through their source, without running any."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import machinery
from types import ModuleType
from typing import NamedTuple

from recordable.names import MAIN, is_within, package_of, script_name
from recordable.provenance.drift import edited_names
from recordable.provenance.running import own_file, source_in
from recordable.provenance.source import Source
from recordable.trust.origins import is_own_source
from recordable.trust.stored_code import names_imported_by


class _Place(NamedTuple):
    """A module has a file, a namespace package has folders, and a regular package has both."""

    file: str | None
    folders: Sequence[str] = ()


@dataclass
class Needed:
    """All that importing some modules would import."""

    files: dict[str, bytes] = field(default_factory=dict)
    """The user's own modules, by their paths below a folder on `sys.path`."""
    others: set[str] = field(default_factory=set)
    """The top-level names of the rest."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why the source of a module of the user's cannot be taken, by the module's name."""
    edits: dict[str, Sequence[str]] = field(default_factory=dict)
    """What in each source is not as it runs, by the module's name."""
    _seen: set[str] = field(default_factory=set)

    def follow(self, module: str) -> None:
        waiting = [module]
        for name in waiting:
            if name not in self._seen:
                self._seen.add(name)
                waiting += self._take(name)

    def _take(self, name: str) -> Iterator[str]:
        """Yield the modules that importing this one would import."""
        if "." in name:
            yield name.rpartition(".")[0]
        if (place := _locate(name)) is None or place.file is None:
            return
        if not is_own_source(package_of(name), place.file):
            self.others.add(package_of(name))
        elif source := self._source(name, place.file):
            is_package = bool(place.folders)
            self.files[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = source.text
            yield from _imports(source, name if is_package else name.rpartition(".")[0])

    def _source(self, name: str, file: str) -> Source | None:
        module = _imported(name)
        source = source_in(file, module) if file.endswith(".py") else None
        if source is None or source.tree is None:
            self.faults[name] = (
                "its file is not Python source" if os.path.exists(file) else "its file is gone"
            )
        elif name == "__main__":
            self.faults[name] = "it is the running script, which no other program knows by that name"
        elif name == script_name() and not source.has_main_guard:
            self.faults[name] = 'it is a script with no `if __name__ == "__main__":`'
        else:
            if module and (edits := edited_names(source, module)):
                self.edits[name] = edits
            return source
        return None


def _imported(name: str) -> ModuleType | None:
    return sys.modules.get("__main__" if name == script_name() or name in MAIN else name)


_unimported: dict[str, _Place] = {}
"""Remembered, since a file may be moved while a job runs."""


def _locate(name: str) -> _Place | None:
    if (module := _imported(name)) is not None:
        return _Place(getattr(module, "__file__", None), list(getattr(module, "__path__", ())))
    if place := _search(name):
        _unimported[name] = place
    return _unimported.get(name)


def _search(name: str) -> _Place | None:
    """Python's own search would import the packages above it."""
    parent, _, last = name.rpartition(".")
    if not parent:
        if (spec := importlib.util.find_spec(name)) is None:
            return None
        return _Place(spec.origin if spec.has_location else None, [*(spec.submodule_search_locations or ())])
    around = _locate(parent)
    stems = [os.path.join(folder, last) for folder in (around.folders if around else ())]
    for stem in stems:
        if os.path.isfile(file := os.path.join(stem, "__init__.py")):
            return _Place(file, [stem])
        for suffix in machinery.all_suffixes():
            if os.path.isfile(stem + suffix):
                return _Place(stem + suffix)
    return _Place(None, folders) if (folders := list(filter(os.path.isdir, stems))) else None


def _imports(source: Source, package: str) -> Iterator[str]:
    """The names that may be modules. Those that `from` takes are often not."""
    for node in source.importable:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            for module in _absolute("." * node.level + (node.module or ""), package):
                yield module
                names = [each.name for each in node.names]
                listed = getattr(sys.modules.get(module), "__all__", ()) if names == ["*"] else names
                yield from (f"{module}.{name}" for name in listed)
        else:
            match names_imported_by(node):
                case [ast.Constant(str(name)), ast.Constant(str(anchor))] if name:
                    yield from _absolute(name, anchor)
                case [ast.Constant(str(name)), *_] if name:
                    yield from _absolute(name, package)
                case [ast.JoinedStr([ast.Constant(str(start)), *_]), *_] if "." in start[1:]:
                    yield from _imported_from(package_of(start) or package_of(package))
                case [_, *_]:
                    yield from _imported_from(package_of(package))


def _imported_from(package: str) -> list[str]:
    """For a name that is computed, as in a registry, what has been imported so far is the best guess."""
    return [name for name, each in list(sys.modules.items()) if is_within(name, package) and own_file(each)]


def _absolute(name: str, package: str) -> Iterator[str]:
    with suppress(ImportError):  # A relative import that leads nowhere, which the module tries and catches.
        yield importlib.util.resolve_name(name, package)
