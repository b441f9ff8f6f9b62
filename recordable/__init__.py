"""A directory-based checkpoint store for PyTorch.

Each name is imported when it is first used, so `import recordable` imports neither torch nor a cloud client.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from recordable.name_clash import refuse_another_stores as _refuse_another_stores

if TYPE_CHECKING:
    from recordable.api.inspect import inspect
    from recordable.api.load import load, loads
    from recordable.api.restore import restore
    from recordable.api.run import Run
    from recordable.api.save import dump, dumps, save
    from recordable.api.verify import verify
    from recordable.codecs.python.registered import register
    from recordable.data.loader import ResumableLoader
    from recordable.data.rng import RngState
    from recordable.distributed.per_rank import PerRank
    from recordable.engine.report import RestoreReport
    from recordable.errors import (
        CorruptError,
        MismatchError,
        NotFoundError,
        RebuildError,
        RecordableError,
        StorageError,
        UnsupportedError,
        UntrustedError,
    )
    from recordable.names import full_classname, instance_full_classname
    from recordable.protocol.base import Recordable
    from recordable.protocol.configs import ConfigFileRecordable, HoconConfigRecordable
    from recordable.protocol.functions import (
        runtime_import,
        runtime_load_recordable,
        runtime_load_recordable_mapping,
        runtime_load_recordable_module,
        save_recordable_mapping,
    )
    from recordable.protocol.modules import RecordableTorchModule, RecordableTorchModuleMapping
    from recordable.protocol.records import DictRecordable, NoneRecordable, RecordableMapping
    from recordable.settings import options
    from recordable.tools.public import convert, export
    from recordable.tools.public import copy as copy

__version__ = "1.1.0"

_refuse_another_stores()

_MODULES = {
    "api.inspect": ("inspect",),
    "api.verify": ("verify",),
    "api.load": ("load", "loads"),
    "api.restore": ("restore",),
    "api.save": ("dump", "dumps", "save"),
    "codecs.python.registered": ("register",),
    "distributed.per_rank": ("PerRank",),
    "engine.report": ("RestoreReport",),
    "errors": (
        "CorruptError",
        "MismatchError",
        "NotFoundError",
        "RebuildError",
        "RecordableError",
        "StorageError",
        "UnsupportedError",
        "UntrustedError",
    ),
    "names": ("full_classname", "instance_full_classname"),
    "protocol.base": ("Recordable",),
    "protocol.configs": ("ConfigFileRecordable", "HoconConfigRecordable"),
    "protocol.functions": (
        "runtime_import",
        "runtime_load_recordable",
        "runtime_load_recordable_mapping",
        "runtime_load_recordable_module",
        "save_recordable_mapping",
    ),
    "protocol.modules": ("RecordableTorchModule", "RecordableTorchModuleMapping"),
    "protocol.records": ("DictRecordable", "NoneRecordable", "RecordableMapping"),
    "settings": ("options",),
    "data.loader": ("ResumableLoader",),
    "data.rng": ("RngState",),
    "api.run": ("Run",),
    "tools.public": ("convert", "copy", "export"),
}

# Without `copy`, so that `import *` does not hide the standard module of that name.
__all__ = [
    "ConfigFileRecordable",
    "CorruptError",
    "DictRecordable",
    "HoconConfigRecordable",
    "MismatchError",
    "NoneRecordable",
    "NotFoundError",
    "PerRank",
    "RebuildError",
    "Recordable",
    "RecordableError",
    "RecordableMapping",
    "RecordableTorchModule",
    "RecordableTorchModuleMapping",
    "RestoreReport",
    "ResumableLoader",
    "RngState",
    "Run",
    "StorageError",
    "UnsupportedError",
    "UntrustedError",
    "convert",
    "dump",
    "dumps",
    "export",
    "full_classname",
    "inspect",
    "instance_full_classname",
    "load",
    "loads",
    "options",
    "register",
    "restore",
    "runtime_import",
    "runtime_load_recordable",
    "runtime_load_recordable_mapping",
    "runtime_load_recordable_module",
    "save",
    "save_recordable_mapping",
    "verify",
]


def _import(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # A checker that saw it would accept any misspelled name.
    __getattr__ = _import


def __dir__() -> list[str]:
    return [*__all__, "copy"]
