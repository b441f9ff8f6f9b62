"""Tensors on their way into a safetensors file. Their bytes are read, and cast, only as that is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from recordable.checkpoint.files import Files
from recordable.checkpoint.plan import File, Part, copy_part
from recordable.errors import MismatchError, UnsupportedError
from recordable.format import safetensors
from recordable.format.dtypes import display_name, itemsize
from recordable.format.records import Tagged
from recordable.logs import warn
from recordable.outline.draw import summary
from recordable.outline.elements import elements_of
from recordable.outline.items import Item

if TYPE_CHECKING:
    import torch

FLOATING = ("float16", "bfloat16", "float32", "float64")


class Exported(NamedTuple):
    tensors: int
    size: int


class Weight(NamedTuple):
    dtype: Any
    """As a checkpoint names it."""
    shape: Sequence[int]
    elements: Part


def stored_weights(items: Mapping[str, Item], files: Files) -> dict[str, Weight]:
    weights = {}
    for name, item in items.items():
        if isinstance(item.node, Tagged) and item.node.record.is_newer:
            raise item.node.record.too_new(item.node.tag)
        if not (stored := item.stored):
            raise unwritable(name, summary(item))
        if _has_state_of_its_own(item.tensor):
            warn(
                f"Only the elements of {name} are exported, not the other state of its {item.tensor['class']}."
            )
        weights[name] = Weight(item.tensor.get("dtype"), stored.shape, elements_of(stored, files))
    return weights


def _has_state_of_its_own(tensor: Tagged) -> bool:
    """torch's own notes on a subclass have private names."""
    has_attributes = any(not name.startswith("_") for name in tensor.get("attributes", ()))
    return "class" in tensor and ("state" in tensor or has_attributes)


def unwritable(name: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The entry {name} ({what}) cannot go in a safetensors file.",
        path=name,
        remedy="Share the checkpoint itself instead of an export.",
    )


def tensor_file(path: str, weights: Mapping[str, Weight]) -> File:
    tensors = []
    for name, (dtype, shape, elements) in weights.items():
        if not (typed := safetensors.from_stored(dtype, shape)) or name == "__metadata__":
            raise unwritable(name, f"{display_name(dtype)} {[*shape]}")
        tensors.append(safetensors.Tensor(name, *typed, elements.nbytes))
    tensors = safetensors.aligned_order(tensors)
    parts = [memoryview(safetensors.header_for(tensors)), *(weights[each.name].elements for each in tensors)]
    return File(path, parts, sum(part.nbytes for part in parts))


def floating_dtype(dtype: str | torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in FLOATING:
        raise ValueError(f"The dtype must be one of {', '.join(FLOATING)}, not {dtype!r}.")
    return name


def cast(weights: Mapping[str, Weight], dtype: str | None) -> dict[str, Weight]:
    """Integers stay as they are. So do floats of 8 bits or less, which mean nothing without their scales."""
    result = dict(weights)
    for name, (stored, shape, elements) in weights.items():
        if dtype and (was := display_name(stored)) in FLOATING and was != dtype:
            result[name] = Weight(dtype, shape, _Cast(name, elements, was, dtype))
    return result


@dataclass(frozen=True)
class _Cast:
    name: str
    elements: Part
    was: str
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.elements.nbytes // itemsize(self.was) * itemsize(self.dtype)

    def copy_to(self, target: memoryview, start: int) -> None:
        """The range holds whole elements, since a file's tensors are aligned."""
        import torch

        result = torch.frombuffer(target, dtype=getattr(torch, self.dtype))
        data = memoryview(bytearray(len(result) * itemsize(self.was)))
        copy_part(self.elements, start // result.itemsize * itemsize(self.was), data)
        result.copy_(values := torch.frombuffer(data, dtype=getattr(torch, self.was)))
        if not result.sum().isfinite() and len(lost := values[result.isinf() & values.isfinite()]):
            raise MismatchError(
                f"{self.name} holds {lost[0].item():g}, which {self.dtype} would turn into infinity.",
                path=self.name,
                remedy="Choose a `dtype` with a wider range, as bfloat16 is to float16, or none.",
            )
