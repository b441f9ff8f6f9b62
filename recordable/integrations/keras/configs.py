"""The classes and functions that a Keras config names. Keras is never left to find one on its own.

Its own have to be on the allowlist. All others are stored beside the config as ordinary names, so that
trust and aliases apply to them, and are handed to Keras as `custom_objects`.
"""

from __future__ import annotations

import inspect
import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from recordable.engine.codec import Unstorable
from recordable.errors import UntrustedError
from recordable.integrations.keras.private import all_layers
from recordable.names import importable_name, package_of
from recordable.trust.allowlist import allow, is_allowlisted

_DATA = ("__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__slice__", "__ellipsis__", "__tuple__")
_FAMILIES = (
    "activations|constraints|dtype_policies|initializers|layers|losses|metrics|ops|optimizers|quantizers|"
    "regularizers"
)
_HOLD_FUNCTIONS = ("activation", "recurrent_activation", "function")
_NOT_FOR_MODELS = "TorchModuleWrapper|TFSMLayer|JaxLayer|FlaxLayer|get|serialize|deserialize"

allow(
    "keras",
    r"(models\.)?(Model|Sequential)|Layer|Operation|\w*DTypePolicy|src\.models\.functional\.Functional",
    rf"(src\.)?({_FAMILIES})(\.[a-z0-9_]+)*\.(?!({_NOT_FOR_MODELS})$)[A-Za-z]\w*",
    r"src\.backend\.torch\.optimizers\.torch_[a-z]+\.[A-Z]\w*",
    r"random\.SeedGenerator",
)


class _Symbol(NamedTuple):
    module: str | None
    name: str
    key: str
    """What Keras looks for among the custom objects."""

    @property
    def is_stock(self) -> bool:
        # Built-in functions such as activations are written with the module "builtins".
        module = "keras.activations" if self.module == "builtins" else self.module
        is_keras = package_of(str(module)) == "keras"
        return self.key == self.name and is_keras and is_allowlisted(f"{module}.{self.name}")


def _symbols(config: Any) -> Iterator[_Symbol]:
    if isinstance(config, dict):
        kind = config.get("class_name")
        if isinstance(kind, str) and "config" in config and kind not in _DATA:
            name = str(config["config"]) if kind == "function" else kind
            key = name if kind == "function" else config.get("registered_name") or name
            yield _Symbol(config.get("module"), name, key)
        config = list(config.values())
    if isinstance(config, list | tuple):
        for each in config:
            yield from _symbols(each)


def describe(obj: Any) -> tuple[Any, dict[str, Any]]:
    """An object's config, and its custom objects. Raises `Unstorable` if safe mode could not rebuild it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            config = json.loads(json.dumps(keras.saving.serialize_keras_object(obj)))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Unstorable(f"Keras cannot write its config ({first_line})") from error
    custom: dict[str, Any] = {}
    functions = _own_functions(obj)
    for symbol in _symbols(config):
        if symbol.name == "__lambda__":
            raise Unstorable("it holds a lambda")
        if symbol.is_stock and (symbol.module != "builtins" or _is_built_in(symbol.name)):
            continue
        if package_of(symbol.module or "") == "keras":
            raise Unstorable(f"Keras cannot rebuild its {symbol.name} in safe mode")
        module = sys.modules.get("__main__" if symbol.module in (None, "builtins") else str(symbol.module))
        held = [each for each in functions if symbol.module == "builtins" and each.__name__ == symbol.name]
        found = keras.saving.get_registered_object(symbol.key) or (
            held[0] if held else getattr(module, symbol.name, None)
        )
        if found is None or importable_name(found) is None:
            raise Unstorable(f"{symbol.name} cannot be imported by its name")
        if custom.setdefault(symbol.key, found) is not found:
            raise Unstorable(f"Keras cannot tell its two {symbol.name} apart")
    if passed_over := [each.__name__ for each in functions if _is_passed_over(each, custom)]:
        raise Unstorable(f"Keras cannot tell its two {passed_over[0]} apart")
    return config, custom


def _own_functions(obj: Any) -> list[Any]:
    """The user's functions in Keras' layers or as a loss. Before Keras 3.16, a config lacks their modules."""
    layers = all_layers(obj) if isinstance(obj, keras.Layer) else []
    stock = (each for each in layers if package_of(type(each).__module__) == "keras")
    held = [vars(layer).get(name) for layer in stock for name in _HOLD_FUNCTIONS]
    held += keras.tree.flatten(getattr(obj, "loss", None))
    return [
        each for each in held if inspect.isfunction(each) and package_of(each.__module__ or "") != "keras"
    ]


def _is_passed_over(function: Any, custom: Mapping[str, Any]) -> bool:
    """Whether Keras would load another function of its name in its place."""
    name = keras.saving.get_registered_name(function)
    return function not in custom.values() and (name in custom or _is_built_in(name))


def _is_built_in(function: str) -> bool:
    return any(hasattr(family, function) for family in (keras.activations, keras.losses, keras.metrics))


def check(config: Any, custom: Mapping[str, Any], file: str) -> None:
    """Refuse a stored config that names anything but allowlisted or `custom` objects, before Keras reads it."""
    refused = {
        f"{symbol.module}.{symbol.name}" if symbol.module else symbol.name
        for symbol in _symbols(config)
        if not (symbol.is_stock or (symbol.key in custom and symbol.name != "__lambda__"))
    }
    if refused:
        raise UntrustedError(
            f"The Keras config of {file} names {', '.join(sorted(refused))}, which its record does not "
            "declare.",
            file=file,
            remedy="If you trust the checkpoint's source, open that file with Keras itself.",
        )
