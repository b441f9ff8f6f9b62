"""Turn stored names into classes and functions, checking each before anything is imported."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from recordable.errors import RebuildError, RecordableError, UntrustedError, needs_consent
from recordable.format import layout
from recordable.format.manifest import Package
from recordable.names import (
    MAIN,
    full_classname,
    importable_name,
    is_within,
    module_name,
    package_of,
    script_name,
    without_stored_package,
)
from recordable.settings import Options, options
from recordable.trust import origins
from recordable.trust.allowlist import is_allowlisted, is_only_for_instances
from recordable.trust.stored_code import StoredCode

_BUILT_IN_ALIASES = {
    "codenets.recordable": "recordable",
    # A stored object may hold one of the public functions, under the name of its module in release 1.0.
    "recordable.api.inspecting": "recordable.api.inspect",
    "recordable.api.inspecting.verify": "recordable.api.verify.verify",
    "recordable.api.loading": "recordable.api.load",
    "recordable.api.restoring": "recordable.api.restore",
    "recordable.api.saving": "recordable.api.save",
    "recordable.training.run": "recordable.api.run",
}
_NAME = re.compile(r"[\w-]+(\.([\w-]+|<locals>))+")
_IS_STORED = "The checkpoint holds the source: if you trust it, pass allow_code=True."
_MANY_NAMES = 4
"""For so many refused names of one package, the error suggests the package."""


class Importer:
    def __init__(
        self,
        chosen: Options,
        packages: Mapping[str, Package] | None = None,
        checkpoint: Path | None = None,
        code: StoredCode | None = None,
    ) -> None:
        self._trusted = [*chosen.trusted, *re.findall(r"[^,\s]+", os.environ.get("RECORDABLE_TRUSTED", ""))]
        self._aliases = {**_BUILT_IN_ALIASES, **chosen.aliases}
        self._packages = packages or {}
        self._checkpoint = checkpoint and checkpoint.resolve()
        """No code in this folder is the user's own."""
        self._code, self._allows_code = code, chosen.allow_code
        self._supplied: dict[str, Any] = {}
        self._resolved: dict[str, Any] = {}
        self._allowed: dict[str, bool] = {}
        self.found: dict[str, Any] = {}
        """What each stored name has stood for, in this call and those nested in it."""
        self.scripts: set[str] = set()
        """Modules that ran as a script when they were saved, so may do their work on import."""
        self.expected: Sequence[str] = ()
        """Names that the call will come to later, such as those behind a user's `load`. An error lists them."""

    def renewed(self, chosen: Options) -> Importer:
        """An importer for the same checkpoint, under the options of a nested call."""
        importer = Importer(chosen, self._packages, self._checkpoint, self._code)
        importer.scripts, importer.expected, importer.found = self.scripts, self.expected, self.found
        importer._resolved.update(self._supplied)
        importer._supplied = self._supplied
        return importer

    def is_supplied(self, name: str) -> bool:
        """Whether the caller handed over the thing itself, in a live object or as an alias."""
        return name in self._supplied or not isinstance(self._alias(name), str)

    def supply(self, name: str, obj: object) -> None:
        """Let a name stand for something that the caller already holds, which needs no trust."""
        self._supplied.setdefault(name, obj)
        self._resolved.setdefault(name, obj)
        self.found.setdefault(name, obj)

    def check(self, names: Iterable[str]) -> None:
        """Raise one error for all the names that may not be imported."""
        if refused := self._refused(names):
            for name in self.expected:
                with suppress(RebuildError):
                    refused |= self._refused([name])
            raise self.refusal(refused)

    def refusal(self, names: Iterable[str]) -> UntrustedError:
        names = sorted(names)
        inside = set(filter(self._is_in_checkpoint, names))  # Trusting their package would not cover these.
        aside = f" Code inside {self._checkpoint} never counts as your own." if inside else ""
        if any(map(self._is_stored, names)):
            aside += f" {_IS_STORED}"
        packages = _packages_to_suggest(set(names) - inside)
        ending = (
            f". That trusts the whole {'package' if len(packages) == 1 else 'packages'} {', '.join(packages)}, "
            "with any function there that runs code. To trust less, pass the names above."
            if packages
            else ", or name whole packages there or in RECORDABLE_TRUSTED."
        )
        return needs_consent(
            f"Loading would run code that you have not trusted: {', '.join(names)}.{aside}",
            "If you trust the checkpoint's source, pass {}" + ending,
            "trusted",
            sorted({*packages, *inside, *(name for name in names if package_of(name) not in packages)}),
        )

    def _refused(self, names: Iterable[str]) -> set[str]:
        renamed = (self._alias(name) for name in sorted(names) if name not in self._resolved)
        return {name for name in renamed if isinstance(name, str) and not self.allows(name)}

    def allows(self, name: str) -> bool:
        if name not in self._allowed:
            if not _NAME.fullmatch(name):
                raise RebuildError(f"{name!r} is not the name of a class or function.")
            self._allowed[name] = self.is_trusted(name) or (
                not self._is_in_checkpoint(name) and self._is_allowlisted(name)
            )
        return self._allowed[name]

    def is_trusted(self, name: str) -> bool:
        """Whether the name is in `trusted`, or is the user's own code. The default allowlist does not count."""
        if self._runs_as_stored(name) or self._is_vouched_for(name) or self._in_script(name) is not None:
            return True
        if origins.is_never_own(package := package_of(name)):
            return False
        if package != "__main__" and origins.locations(package) is None:
            raise self._not_found(name, f"there is no module {package!r}")
        return origins.is_own_code(name) and not self._is_in_checkpoint(name)

    def _is_stored(self, name: str) -> bool:
        return self._code is not None and self._code.has(name)

    def _runs_as_stored(self, name: str) -> bool:
        return self._allows_code and self._is_stored(name)

    def stored_package(self, name: str) -> str | None:
        """Return the package of the stored code if it may run, after importing the module of `name` from it."""
        if self._runs_as_stored(name):
            self.import_name(name)
        return self._code.package if self._code and self._allows_code else None

    def _is_vouched_for(self, name: str) -> bool:
        """Trusting a package does not cover a checkpoint that happens to lie in its folder."""
        prefixes = [prefix for prefix in self._trusted if is_within(name, prefix)]
        return bool(prefixes) and (
            not self._is_in_checkpoint(name) or any(map(self._is_in_checkpoint, prefixes))
        )

    def _is_in_checkpoint(self, name: str) -> bool:
        if self._checkpoint is None or package_of(name) in ("__main__", "recordable"):
            return False
        places = [place for level in origins.trail(name) for place in level]
        # A virtual environment in a project's folder is no part of a checkpoint that was saved there.
        inside = (place for place in places if place.is_relative_to(self._checkpoint))
        return not all(map(origins.is_in_environment, inside))

    def _is_allowlisted(self, name: str) -> bool:
        try:
            return is_allowlisted(name)
        except ImportError as error:
            raise self._not_found(name, str(error)) from error

    def resolve(self, stored: str) -> Any:
        """A class or function as a value, which the loaded objects may call with any arguments."""
        found = self._resolve(stored)
        if (
            isinstance(found, type)
            and not self.is_supplied(stored)
            and self.renamed(stored) not in self._trusted
        ):
            home = _home(found)
            if is_only_for_instances(home) and not self.is_trusted(home):
                raise self.refusal([home])
        return found

    def _resolve(self, stored: str) -> Any:
        if stored not in self._resolved:
            found = self._alias(stored)
            if isinstance(found, str):
                self.check([stored])
                name, found = found, self.import_name(found)
                self.check_home(name, found)
            self._resolved[stored] = self.found[stored] = found
        return self._resolved[stored]

    def resolve_class(self, stored: str, base: type = object) -> Any:
        """The class of an object that is rebuilt."""
        found = self._resolve(stored)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise RebuildError(
                f"{stored} is no longer a subclass of {base.__name__}.",
                remedy=f"Pass aliases={{{stored!r}: TheClass}}.",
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
        # Only what is defined in the class comes with it. What it inherits or holds is checked by its name.
        found = _descend(new, rest.split(".")[1:])
        return found if not rest or _home(found) == _home(new) + rest else _home(new) + rest

    def check_home(self, name: str, found: Any) -> None:
        """A module's attributes include all that it imported, so trust must hold where `found` is defined."""
        home = _home(found)
        if not (isinstance(found, type) or inspect.isroutine(found) or home == name):
            raise UntrustedError(f"{name} is a {type(found).__name__}, not a class or function.")
        with suppress(RebuildError):
            if name in self._trusted or self.allows(home):
                return
        problem = f"{name} is not defined there: it is {home}."
        raise needs_consent(problem, "If you trust the checkpoint's source, pass {}.", "trusted", [home])

    def _in_script(self, name: str) -> Any:
        """What the running script or notebook has under this name, or defines in another script's stead."""
        running = (script_name(), "__main__")
        module = next((each for each in (*running, *self.scripts) if name.startswith(f"{each}.")), None)
        if module is None or origins.script_is_standard():
            return None
        found = _descend(sys.modules["__main__"], name[len(module) + 1 :].split("."))
        return found if module in running or getattr(found, "__module__", None) in MAIN else None

    def import_name(self, name: str) -> Any:
        """Import whatever a name means, with no regard to trust."""
        if "<locals>" in name:
            raise self._not_found(name, "it was defined inside a function")
        parts = name.split(".")
        if self._code and self._runs_as_stored(name):
            parts.insert(0, self._code.package)
        elif (found := self._in_script(name)) is not None:
            return found
        module, depth = self._import_module(parts[0], name), 1
        while depth < len(parts) - 1:
            below = ".".join(parts[: depth + 1])
            is_found = below in sys.modules or (
                hasattr(module, "__path__") and importlib.util.find_spec(below)
            )
            if not is_found:
                break
            module, depth = self._import_module(below, name), depth + 1
        try:
            found = _descend(module, parts[depth:])
        except ImportError as error:  # A package that imports its contents lazily.
            raise self._not_found(name, str(error)) from error
        if found is None:
            raise self._not_found(
                name, f"{without_stored_package(module.__name__)} has no {'.'.join(parts[depth:])}"
            )
        return found

    def _import_module(self, module: str, name: str) -> Any:
        try:
            is_script = module in self.scripts or module.endswith(".__main__")
            if is_script and module not in sys.modules:
                spec = importlib.util.find_spec(module)
                if spec and not origins.has_main_guard(spec.origin or ""):
                    raise RebuildError(
                        f"{name} is defined in the script {spec.origin}, which importing would run.",
                        file=spec.origin,
                        remedy='Put its work under `if __name__ == "__main__":`, move the class to a module, or '
                        f"pass aliases={{{name!r}: TheClass}}.",
                    )
            return importlib.import_module(module)
        except RecordableError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, ImportError) else f"importing {module} raised {error!r}"
            raise self._not_found(name, reason) from error

    def _not_found(self, name: str, reason: str) -> RebuildError:
        remedy = f"Make it importable, pass aliases={{{name!r}: TheClass}}, or `restore` into live objects."
        if (saved := self._packages.get(package_of(name))) and "<locals>" not in name:
            remedy = (
                f"It was saved with {saved.distribution} {saved.version}: install that, or use `aliases`."
            )
        if self._runs_as_stored(name):
            remedy = (
                f"The stored code needs the packages in the checkpoint's {layout.CODE}/{layout.REQUIREMENTS}."
            )
        elif self._is_stored(name):
            remedy = f"{_IS_STORED} Otherwise: {remedy[0].lower()}{remedy[1:]}"
        return RebuildError(f"Cannot import {name}: {reason}.", remedy=remedy)


def trusting(cls: type) -> AbstractContextManager[None]:
    """Around the `load` of a class: its name means this very class, and its package may be imported."""
    package = package_of(module_name(cls))
    trusted = () if origins.is_never_own(package) else package
    return options(trusted=trusted, aliases={full_classname(cls): cls})


def _packages_to_suggest(names: Iterable[str]) -> list[str]:
    """Never the standard library's, where `builtins` or `os` alone would let a checkpoint do anything."""
    counts = Counter(map(package_of, names))
    return sorted(each for each in counts.keys() - sys.stdlib_module_names if counts[each] >= _MANY_NAMES)


def _home(found: Any) -> str:
    """The name under which something is defined."""
    name = getattr(found, "__qualname__", None) or getattr(found, "__name__", "_")
    return importable_name(found) or f"{module_name(found)}.{name}"


def _descend(found: Any, attributes: Iterable[str]) -> Any:
    """Follow attributes through nested classes only, never through other modules or instances."""
    for depth, attribute in enumerate(attributes):
        if (depth and not isinstance(found, type)) or attribute.startswith("__"):
            return None
        found = getattr(found, attribute, None)
    return found
