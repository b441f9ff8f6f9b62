"""Where a top-level package comes from, found out without importing it."""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from recordable.checkpoint.manifest import Package
from recordable.names import package_of, script_name


def locations(package: str) -> list[Path] | None:
    """The file or folders that importing it would run; None if it cannot be found."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        file = getattr(sys.modules.get(package), "__file__", None)
        return [Path(file).resolve()] if file else None
    if spec is None:
        return None
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(place).resolve() for place in places]


@functools.cache
def _library_folders() -> list[Path]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    return [Path(folder).resolve() for folder in (*folders, site.getusersitepackages())]


def _is_installed(place: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*place.parts}) or any(
        place.is_relative_to(folder) for folder in _library_folders()
    )


def is_own_code(package: str) -> bool:
    """Whether it is the running script, lies outside the installed libraries, or builds on this one."""
    if package in ("recordable", "stores"):
        return False
    if package in ("__main__", script_name()):
        return True
    places = locations(package)
    if not places:
        return False
    if not any(map(_is_installed, places)):
        return True
    distribution = _distribution(package)
    requirements = (distribution and distribution.requires) or ()
    return any(re.match(r"recordable(?![\w.-])", each, re.IGNORECASE) for each in requirements)


@functools.cache
def _distributions_by_package() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


@functools.cache
def _distribution(package: str) -> metadata.Distribution | None:
    if package in sys.stdlib_module_names or not package.isidentifier():
        return None
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        if not any(map(_is_installed, locations(package) or ())):
            return None
    # Few packages are named otherwise than their distribution, and the search for those is slow.
    return next(map(metadata.distribution, _distributions_by_package().get(package, ())), None)


@functools.cache
def installed(package: str) -> Package | None:
    distribution = None if package == package_of(script_name()) else _distribution(package)
    return Package(distribution.name, distribution.version) if distribution else None


def has_main_guard(file: str) -> bool:
    try:
        statements = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    guard = re.compile(r"(__name__ == '__main__'|'__main__' == __name__|__name__ in .*'__main__')")
    return any(isinstance(each, ast.If) and guard.search(ast.unparse(each.test)) for each in statements)
