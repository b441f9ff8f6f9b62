"""torch's small types: dtypes, sizes and generators."""

from __future__ import annotations

import functools
from typing import Any

import torch

from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.registered import Converter
from recordable.codecs.python.scalars import scalar
from recordable.codecs.torch.devices import exists
from recordable.engine.codec import Decoder, Folder, Unstorable
from recordable.engine.registry import codec
from recordable.errors import RebuildError
from recordable.format.dtypes import itemsize

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_CONSTANTS = {name: value for name, value in vars(torch).items() if type(value) in _CONSTANT_TYPES}


def constant_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def constant(name: str) -> Any:
    if name not in _CONSTANTS:
        raise RebuildError(f"torch {torch.__version__} has no {name!r}.", remedy="Load with a newer torch.")
    return _CONSTANTS[name]


@functools.lru_cache(maxsize=64)
def ordinary_dtype(name: str) -> torch.dtype:
    dtype = constant(name)
    if type(dtype) is not torch.dtype or name.startswith("q") or dtype.itemsize != itemsize(name):
        raise ValueError(f"{dtype} is not the type of an ordinary tensor")
    return dtype


scalar("torch.constant", _CONSTANT_TYPES, constant_name, constant)
scalar("torch.size", torch.Size, list, torch.Size)


@codec
class TorchGeneratorCodec(GeneratorCodec):
    tag = "torch.generator"
    types = (torch.Generator,)

    def algorithm(self, generator: Any) -> str:
        return str(generator.device.type)

    def create(self, algorithm: str, decoder: Decoder) -> Any:
        if not exists(torch.device(algorithm)):
            raise RebuildError(
                f"Cannot rebuild a torch.Generator for {algorithm}, since this machine has no such device.",
                remedy="Leave it out with `only`.",
            )
        return torch.Generator(algorithm)

    def get(self, generator: Any) -> Any:
        return generator.get_state()

    def set(self, generator: Any, state: Any) -> None:
        generator.set_state(state.cpu())


@codec
class PackedWeightsCodec(Converter):
    """The weights of quantized layers, which live in objects of C++ classes."""

    tag = "torch.packed"
    types = (torch.ScriptObject,)
    _FAMILY = "__torch__.torch.classes.quantized."

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        try:
            state, name = obj.__getstate__()
        except (RuntimeError, AttributeError) as error:
            raise Unstorable("it is a C++ object with no state that can be read") from error
        if not name.startswith(self._FAMILY):
            raise Unstorable(f"it is an object of the C++ class {name}")
        return [state, name.removeprefix(self._FAMILY)]

    def from_data(self, data: Any, version: int) -> Any:
        packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
        packed.__setstate__((data[0], self._FAMILY + data[1]))
        return packed
