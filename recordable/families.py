"""Support for another package's types is one module, imported only when that package appears."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from recordable import integrations

_CORE = {
    "python": "recordable.codecs.python",
    "numpy": "recordable.codecs.numpy",
    "torch": "recordable.codecs.torch",
    "pyhocon": "recordable.codecs.pyhocon",
    "protocol": "recordable.protocol.records",
    "config": "recordable.protocol.configs",
}


@functools.cache
def _modules() -> dict[str, str]:
    found = (module.name for module in pkgutil.iter_modules(integrations.__path__))
    return {name: f"{integrations.__name__}.{name}" for name in found if not name.startswith("_")} | _CORE


def load_family(name: str) -> None:
    """Let the module for a top-level package, if there is one, add its codecs and its vetted names."""
    if module := _modules().get(name):
        importlib.import_module(module)
