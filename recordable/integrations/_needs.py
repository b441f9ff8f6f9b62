"""Packages that an integration needs besides the one whose types it stores."""

from __future__ import annotations

import importlib

from recordable.checkpoint.records import Tagged
from recordable.engine.codec import Unstorable
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.errors import RebuildError
from recordable.names import package_of


def needed_to_save(module: str, extra: str, encoder: Encoder) -> None:
    """Import it, and put its version in the manifest."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        reason = f"storing it needs {package_of(module)}, which comes with the extra `recordable[{extra}]`"
        raise Unstorable(reason, is_essential=True) from error
    encoder.job.packages.add(package_of(module))


def needed_to_load(module: str, node: Tagged, decoder: Decoder) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        saved = decoder.source.packages.get(package_of(module))
        needed = f"{saved.distribution} (it was saved with {saved.version})" if saved else package_of(module)
        raise RebuildError(f"Cannot load {node['$in'].path}: {error}. Install {needed}.") from error
