"""The code that a save stores: the user's modules that its classes need, and a requirements file."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recordable.errors import UnsupportedError
from recordable.format.layout import REQUIREMENTS
from recordable.names import MAIN, is_findable, module_name, package_of, script_name, stored_package_of
from recordable.provenance.drift import edited_functions, with_bases
from recordable.provenance.imports import Needed
from recordable.provenance.running import own_file, source_in
from recordable.trust.origins import installed, is_downloaded
from recordable.trust.stored_code import files_of


@dataclass(frozen=True)
class Bundle:
    files: Mapping[str, bytes]
    """By their paths in the code's folder."""
    without: Sequence[str]
    """The user's classes and functions that it does not provide."""
    shortfalls: Sequence[str]
    """For a warning: what was asked for and could not be taken, or is not as it runs."""


def one_version_each(named: Mapping[str, Any], namesakes: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A checkpoint has one class for a name. If one of two came from stored code, their sources have to agree."""
    chosen = dict(named)
    for name, other in namesakes:
        both = [chosen[name], other]
        if loaded := list(filter(stored_package_of, both)):
            needed = Needed()
            if any(_take(each, needed) for each in both if each not in loaded):
                raise _two_versions(name)
            _merged([*_stored_files(loaded), needed.files])
            chosen[name] = loaded[0]
    return chosen


def bundle(named: Mapping[str, Any], packages: Iterable[str], *, takes_own: bool) -> Bundle:
    """What came from a checkpoint keeps its code. The program's own is taken only if `takes_own`."""
    own = {name: obj for name, obj in sorted(named.items()) if not stored_package_of(obj) and _is_users(obj)}
    earlier, needed = _stored_files(named.values()), Needed()
    faults = {name: fault for name, obj in own.items() if takes_own and (fault := _take(obj, needed))}
    explained = {module_name(own[name]) for name in faults}
    unexplained = {module: fault for module, fault in needed.faults.items() if module not in explained}
    shortfalls = [f"{name} is left out, since {fault}" for name, fault in (faults | unexplained).items()]
    taken = (obj for name, obj in own.items() if takes_own and name not in faults)
    for module, edits in (_edits_in(taken) | needed.edits).items():
        shortfalls.append(f"the file of {module} differs from the running code in {', '.join(edits)}")
    files = _merged([*earlier, needed.files])
    files[REQUIREMENTS] = _requirements({"recordable", *packages, *needed.others}, earlier)
    return Bundle(files, list(faults if takes_own else own), shortfalls)


def _edits_in(objects: Iterable[object]) -> dict[str, Sequence[str]]:
    """An object from before a reload runs methods that neither its module nor the file has any more."""
    found: dict[str, Sequence[str]] = {}
    for each in (base for obj in objects for base in with_bases(obj)):
        module = sys.modules.get(each.__module__)
        source = source_in(file, module) if (file := own_file(module)) else None
        if module and source and (edits := edited_functions(source, module, each)):
            found[module_name(each)] = sorted({*found.get(module_name(each), ()), *edits})
    return found


def _stored_files(objects: Iterable[object]) -> list[Mapping[str, bytes]]:
    return list(map(files_of, sorted(set(filter(None, map(stored_package_of, objects))))))


def _merged(versions: Iterable[Mapping[str, bytes]]) -> dict[str, bytes]:
    merged: dict[str, bytes] = {}
    for files in versions:
        for path, content in files.items():
            if path != REQUIREMENTS and merged.setdefault(path, content) != content:
                raise _two_versions(path)
    return dict(sorted(merged.items()))


def _two_versions(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot store objects of two versions of {name} together.",
        remedy="Save them in separate checkpoints, or store just the `state_dict()` of one.",
    )


def _requirements(packages: Iterable[str], earlier: Iterable[Mapping[str, bytes]]) -> bytes:
    lines = (line for files in earlier for line in files.get(REQUIREMENTS, b"").decode().split())
    pins = {line.partition("==")[0]: line for line in lines}
    for distribution, version in filter(None, map(installed, packages)):
        pins[distribution] = f"{distribution}=={version.partition('+')[0]}"  # No index has "2.13.0+cpu".
    return "".join(f"{line}\n" for line in sorted(pins.values(), key=str.lower)).encode()


def _is_users(obj: object) -> bool:
    """Whether installing the requirements would not provide it."""
    name = str(getattr(obj, "__module__", ""))
    module = sys.modules.get(name)
    return (
        name in MAIN
        or bool(own_file(module))
        or is_downloaded(package_of(name), getattr(module, "__file__", None))
    )


def _take(obj: Any, needed: Needed) -> str | None:
    """Return the reason if importing the stored source would not give this class or function."""
    module, name = sys.modules.get(obj.__module__), module_name(obj)
    if obj.__module__ in MAIN and script_name() == "__main__":
        return "it is defined in a notebook, or in a script that cannot be imported"
    if not (file := own_file(module)):
        return "it is not your own source"
    qualname = getattr(obj, "__qualname__", "")
    if "<locals>" in qualname or not is_findable(obj):
        return "it cannot be imported by its name"
    source = source_in(file, module)
    written: Iterable[ast.AST] = source.definitions.get(qualname, ()) if source else ()
    if source and written and not any(each in source.importable for each in written):
        return "it is defined under the script's main guard"
    needed.follow(name)
    return needed.faults.get(name)
