"""Where a top-level package comes from, found out without importing it."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib import machinery, metadata
from pathlib import Path

from recordable.format.manifest import Package
from recordable.names import STORED_PACKAGE, package_of, script_name
from recordable.plugins import is_known_library, is_namesake

# The Hugging Face libraries keep the code that they download in these, in a folder that they add to `sys.path`.
_DOWNLOADED = ("transformers_modules", "datasets_modules", "evaluate_modules", "diffusers_modules")


def is_never_own(package: str) -> bool:
    return package in ("recordable", "stores", *_DOWNLOADED) or package.startswith(STORED_PACKAGE)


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


def is_in_environment(place: Path) -> bool:
    """Whether it is among the running interpreter's own libraries."""
    return any(place.is_relative_to(folder) for folder in _library_folders())


def is_installed(place: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*place.parts}) or is_in_environment(place)


def _is_in_a_hub_cache(place: Path) -> bool:
    """Whether `torch.hub` or the Hugging Face hub downloaded it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    torch_hub = Path(os.path.expanduser(os.environ.get("TORCH_HOME", cache / "torch")), "hub").resolve()
    return place.is_relative_to(torch_hub) or any(part.startswith("models--") for part in place.parts)


def trail(name: str) -> list[list[Path]]:
    """The files and folders of each package and module that importing a dotted name would pass through.

    Any folder can be imported as a namespace package, so a name can lead far from where it starts.
    """
    package, *parts = name.split(".")
    levels = [locations(package) or []]
    for part in parts:
        below = (
            folder / f"{part}{suffix}" for folder in levels[-1] for suffix in ("", *machinery.all_suffixes())
        )
        if not (found := [place.resolve() for place in below if os.path.exists(place)]):
            break
        levels.append(found)
    return levels


def is_own_code(name: str) -> bool:
    """Whether a dotted name is the running script's, lies outside the libraries, or builds on this one."""
    package = package_of(name)
    if is_never_own(package):
        return False
    if package == "__main__":
        return True
    return _are_own(package, trail(name)[-1])


def _are_own(package: str, places: Sequence[Path]) -> bool:
    if any(map(_is_in_a_hub_cache, places)):
        return False
    if not any(map(is_installed, places)):
        return bool(places)
    distributions = _distributions(package)
    return bool(distributions) and all(map(_depends_on_us, distributions))


@functools.cache
def is_own_source(package: str, file: str) -> bool:
    """Whether a module's file is the user's to hash and store. A known library's is not, even in a clone."""
    if is_never_own(package) or is_known_library(package):
        return False
    return _are_own(package, [Path(file).resolve()])


def is_downloaded(package: str, file: str | None) -> bool:
    return package in _DOWNLOADED or bool(file and _is_in_a_hub_cache(Path(file)))


def _depends_on_us(distribution: metadata.Distribution) -> bool:
    """An optional extra does not count: a large library that offers one was not written for this one."""
    pattern = re.compile(r"recordable(?![\w.-])(?!.*\bextra\s*==)", re.IGNORECASE)
    return any(map(pattern.match, distribution.requires or ()))


def script_is_standard() -> bool:
    """Whether the running script is a tool of the standard library, as with `python -m timeit`."""
    package = package_of(script_name())
    return package in sys.stdlib_module_names and not is_own_code(package)


@functools.cache
def _distributions_by_package() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


@functools.cache
def _distributions(package: str) -> list[metadata.Distribution]:
    """Several can share a namespace package."""
    if package in sys.stdlib_module_names or not package.isidentifier():
        return []
    try:
        return [metadata.distribution(package)]
    except metadata.PackageNotFoundError:
        if not any(map(is_installed, locations(package) or ())):
            return []
    # Few packages are named otherwise than their distribution, and the search for those is slow.
    names = _distributions_by_package().get(package, ())
    return [metadata.distribution(name) for name in names if name]  # A broken install leaves one with none.


@functools.cache
def installed(package: str) -> Package | None:
    found = [] if package == script_name() or is_namesake(package) else _distributions(package)
    return Package(found[0].name, found[0].version) if found else None


def has_main_guard(file: str) -> bool:
    try:
        statements = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    return any(map(is_main_guard, statements))


def is_main_guard(statement: ast.stmt) -> bool:
    guard = r"(__name__ == '__main__'|'__main__' == __name__|__name__ in .*'__main__')"
    return isinstance(statement, ast.If) and bool(re.search(guard, ast.unparse(statement.test)))
