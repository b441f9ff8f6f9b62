"""The records that are torch modules."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from recordable.codecs.torch import private
from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.registry import route
from recordable.errors import MismatchError, RebuildError
from recordable.names import full_classname
from recordable.protocol.base import Recordable, public
from recordable.protocol.functions import runtime_load_recordable_mapping
from recordable.protocol.legacy import load_pickled_module, read_legacy
from recordable.settings import resolve


@public
class RecordableTorchModule(nn.Module, Recordable):
    """An `nn.Module` with `save` and `load`. Loading runs no constructor, so yours may take any arguments.

    Example:
        >>> class Tagger(recordable.RecordableTorchModule):
        ...     def __init__(self, tags):
        ...         super().__init__()
        ...         self.head = torch.nn.Linear(4, tags)
        >>> Tagger(tags=2).save("exp")
        True
        >>> Tagger.load("exp").head
        Linear(in_features=4, out_features=2, bias=True)
    """

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        module: Self
        if (folder / "model.bin").exists() and not (folder / "state_dict.pth").exists():
            module = load_pickled_module(folder / "model.bin")
            return module
        with read_legacy(folder / "state_dict.pth") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
        try:
            module = cls()
        except TypeError as error:
            raise RebuildError(
                f"{file} holds weights alone, and {full_classname(cls)}() needs arguments.",
                file=file,
                remedy="Build the module, and give it `torch.load(file, weights_only=True)` through "
                "`load_state_dict`.",
            ) from error
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            raise MismatchError(
                f"{file} does not fit {full_classname(cls)}(): {error}",
                file=file,
                remedy="Use the version of the class that saved it.",
            ) from error
        device = resolve().device
        return module if device is None else module.to(device)


@public
class RecordableTorchModuleMapping(nn.ModuleDict, RecordableTorchModule):
    """An `nn.ModuleDict` with `save` and `load`, which stores each module in a subfolder.

    Args:
        records: The modules to start with, by name.

    Raises:
        TypeError: A value is not a module.

    Example:
        >>> recordable.RecordableTorchModuleMapping({"head": torch.nn.Linear(4, 2)}).save("exp")
        True
        >>> recordable.RecordableTorchModuleMapping.load("exp").records
        {'head': Linear(in_features=4, out_features=2, bias=True)}
    """

    def __init__(self, records: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__(records)

    @property
    def records(self) -> dict[str, Any]:
        return private.children(self)

    @records.setter
    def records(self, records: Mapping[str, nn.Module]) -> None:
        replacements = dict(records)
        self.clear()
        self.update(replacements)

    @classmethod
    def _load_legacy(cls, folder: Path) -> Self:
        return cls(runtime_load_recordable_mapping(folder))


class ModuleMappingCodec(ModuleCodec):
    """Its nodes are those of any module."""

    types = (RecordableTorchModuleMapping,)
    claims_weights = False


route(ModuleMappingCodec())
