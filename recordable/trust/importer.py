"""Turn stored names into classes and functions, checking each before anything is imported."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from recordable import settings
from recordable.checkpoint.manifest import Package
from recordable.errors import RebuildError, UntrustedError
from recordable.names import full_classname, importable_name, is_within, module_name, package_of, script_name
from recordable.trust import origins
from recordable.trust.vetted import is_vetted

_BUILT_IN_ALIASES = {"codenets.recordable": "recordable"}
_NAME = re.compile(r"[\w-]+(\.([\w-]+|<locals>))+")


class Importer:
    def __init__(self, packages: Mapping[str, Package] | None = None, checkpoint: Path | None = None) -> None:
        chosen = settings.current()
        self._trusted = [*chosen.trusted, *re.findall(r"[^,\s]+", os.environ.get("RECORDABLE_TRUSTED", ""))]
        self._aliases = {**_BUILT_IN_ALIASES, **chosen.aliases}
        self._packages = packages or {}
        self.checkpoint = checkpoint and checkpoint.resolve()
        self._resolved: dict[str, Any] = {}
        self._own: dict[str, bool] = {}
        self.scripts: set[str] = set()
        """Modules that ran as a script when they were saved, so may do their work on import."""

    def supply(self, name: str, obj: object) -> None:
        """Let a name stand for something that the caller already holds, which needs no trust."""
        self._resolved.setdefault(name, obj)

    def check(self, names: Iterable[str]) -> None:
        """Raise one error for all the names that may not be imported."""
        renamed = {self._alias(name) for name in names if name not in self._resolved}
        refused = sorted(name for name in renamed if isinstance(name, str) and not self.allows(name))
        if refused:
            raise UntrustedError(
                f"Loading would import {', '.join(refused)}, which is neither your own code nor on the vetted "
                f"list. If you trust the checkpoint's source, pass trusted={refused!r}, or name whole packages "
                "there or in RECORDABLE_TRUSTED."
            )

    def allows(self, name: str) -> bool:
        if not _NAME.fullmatch(name):
            raise RebuildError(f"{name!r} is not the name of a class or function.")
        if any(is_within(name, prefix) for prefix in self._trusted) or self._in_script(name) is not None:
            return True
        package = package_of(name)
        if package not in self._own:
            places = [] if package == "__main__" else origins.locations(package)
            if places is None:
                raise self._not_found(name, f"there is no module {package!r}")
            inside = self.checkpoint and any(place.is_relative_to(self.checkpoint) for place in places)
            self._own[package] = not inside and origins.is_own_code(package)
        return self._own[package] or is_vetted(name)

    def resolve(self, stored: str) -> Any:
        if stored not in self._resolved:
            found = self._alias(stored)
            if isinstance(found, str):
                self.check([stored])
                found = self._checked(found, self.import_name(found))
            self._resolved[stored] = found
        return self._resolved[stored]

    def resolve_class(self, stored: str, base: type = object) -> Any:
        found = self.resolve(stored)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise RebuildError(
                f"{stored} is no longer a subclass of {base.__name__}. Pass aliases={{{stored!r}: TheClass}}."
            )
        return found

    def renamed(self, stored: str) -> str:
        found = self._alias(stored)
        return found if isinstance(found, str) else full_classname(found)

    def aliased(self, stored: str) -> Any:
        """What an alias makes of a name, with no regard to trust; None if there is none."""
        found = self._alias(stored)
        return None if found == stored else self.import_name(found) if isinstance(found, str) else found

    def means(self, stored: str, cls: type) -> bool:
        """Whether a name is this class's, allowing for aliases and for a move to another module."""
        found = self._alias(stored)
        return found.rpartition(".")[2] == cls.__name__ if isinstance(found, str) else found is cls

    def _alias(self, name: str) -> Any:
        """Apply the most specific alias: another name comes back, or the thing itself."""
        prefix = max((old for old in self._aliases if is_within(name, old)), key=len, default=None)
        if prefix is None:
            return name
        new, rest = self._aliases[prefix], name[len(prefix) :]
        if inspect.ismodule(new):
            new = new.__name__
        if isinstance(new, str):
            return new + rest
        return _descend(new, rest.split(".")[1:]) or name

    def _checked(self, name: str, found: Any) -> Any:
        """A module's attributes include all that it imported, so trust must hold where `found` is defined."""
        home = importable_name(found) or f"{module_name(found)}.{getattr(found, '__name__', '_')}"
        if not (isinstance(found, type) or inspect.isroutine(found) or home == name):
            raise UntrustedError(f"{name} is a {type(found).__name__}, not a class or function.")
        if name not in self._trusted and not (_NAME.fullmatch(home) and self.allows(home)):
            raise UntrustedError(
                f"{name} is not defined there: it is {home}. If you trust the checkpoint's source, "
                f"pass trusted={[home]!r}."
            )
        return found

    def _in_script(self, name: str) -> Any:
        """What the running script or notebook has under this name."""
        for module in (script_name(), "__main__"):
            if name.startswith(f"{module}."):
                return _descend(sys.modules["__main__"], name[len(module) + 1 :].split("."))
        return None

    def import_name(self, name: str) -> Any:
        """Import whatever a name means, with no regard to trust."""
        if "<locals>" in name:
            raise self._not_found(name, "it was defined inside a function")
        if (found := self._in_script(name)) is not None:
            return found
        parts = name.split(".")
        module, depth = self._import_module(parts[0], name), 1
        while depth < len(parts) - 1 and hasattr(module, "__path__"):
            below = ".".join(parts[: depth + 1])
            if below not in sys.modules and importlib.util.find_spec(below) is None:
                break
            module, depth = self._import_module(below, name), depth + 1
        try:
            found = _descend(module, parts[depth:])
        except ImportError as error:  # A package that imports its contents lazily.
            raise self._not_found(name, str(error)) from error
        if found is None:
            raise self._not_found(name, f"{module.__name__} has no {'.'.join(parts[depth:])}")
        return found

    def _import_module(self, module: str, name: str) -> Any:
        try:
            if module not in sys.modules and (module in self.scripts or module.endswith(".__main__")):
                spec = importlib.util.find_spec(module)
                if spec and not origins.has_main_guard(spec.origin or ""):
                    raise RebuildError(
                        f"{name} is defined in the script {spec.origin}, which importing would run. Put its "
                        'work under `if __name__ == "__main__":`, move the class to a module, or pass '
                        f"aliases={{{name!r}: TheClass}}."
                    )
            return importlib.import_module(module)
        except ImportError as error:
            raise self._not_found(name, str(error)) from error

    def _not_found(self, name: str, reason: str) -> RebuildError:
        remedy = f"Make it importable, pass aliases={{{name!r}: TheClass}}, or `restore` into live objects."
        if (saved := self._packages.get(package_of(name))) and "<locals>" not in name:
            remedy = (
                f"It was saved with {saved.distribution} {saved.version}: install that, or use `aliases`."
            )
        return RebuildError(f"Cannot import {name}: {reason}. {remedy}")


def _descend(found: Any, attributes: Iterable[str]) -> Any:
    """Follow attributes through nested classes only, never through other modules or instances."""
    for depth, attribute in enumerate(attributes):
        if (depth and not isinstance(found, type)) or attribute.startswith("__"):
            return None
        found = getattr(found, attribute, None)
    return found
