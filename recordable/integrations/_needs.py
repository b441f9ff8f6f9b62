"""Packages that an integration needs besides the one whose types it stores."""

from __future__ import annotations

import importlib

from recordable.engine.codec import Decoder, Encoder, Unstorable
from recordable.engine.registry import lacks_package
from recordable.format.records import Tagged
from recordable.names import package_of


def needed_to_save(module: str, extra: str, encoder: Encoder) -> None:
    """Import it, and put its version in the manifest."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        reason = f"storing it needs {package_of(module)}, which comes with the extra `recordable[{extra}]`"
        raise Unstorable(reason, is_essential=True) from error
    encoder.context.packages.add(package_of(module))


def needed_to_load(module: str, node: Tagged, decoder: Decoder) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise lacks_package(package_of(module), error, node, decoder.context.packages) from error
