"""A model whose tensors stay in the checkpoint until they are written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from recordable.api.load import rebuild
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.plan import copy_part
from recordable.codecs.torch.memory import has_memory, is_ordinary, memory_of, plain, row_major_bytes
from recordable.codecs.torch.metadata import NAMES
from recordable.codecs.torch.values import constant
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.format.arrays import StoredArray
from recordable.format.nodes import view_of
from recordable.format.scan import scan
from recordable.format.tags import SHARDED
from recordable.outline.elements import elements_of
from recordable.paths import Selector
from recordable.tools.export.lineage import Lineage
from recordable.tools.export.weights import Weight, unwritable
from recordable.trust.versions import version_warning

Tensors: TypeAlias = dict[str, torch.Tensor]

_LARGEST_READ = 64 << 10
"""Small tensors that are no parameters, such as indices, are there for the libraries to use."""


class Gap(nn.Module):
    """Stands for a value that could not be stored. It is a module, since the value may have been one."""

    def load_state_dict(self, *_: Any, **__: Any) -> Any:
        return None


@dataclass
class Hollow:
    model: Any
    checkpoint: Checkpoint
    arrays: dict[torch.Tensor, StoredArray] = field(default_factory=dict)
    """The elements that each of the model's tensors on the meta device stands for."""

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if (stored := self.arrays.get(tensor)) is None:
            return tensor
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self.checkpoint.read([(stored, memory_of(result), None)])
        return result

    def fill(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give some of the model's tensors their elements."""
        for tensor in tensors:
            if tensor in self.arrays:
                filled = self.read(tensor)
                is_parameter = isinstance(tensor, nn.Parameter)
                del self.arrays[tensor]
                torch.utils.swap_tensors(
                    tensor, nn.Parameter(filled, tensor.requires_grad) if is_parameter else filled
                )

    def converted(self, state: Tensors, convert: Callable[[Tensors], Tensors]) -> dict[str, Weight]:
        """What a library's function makes of the model's tensors, with few of them in memory at a time.

        A run on the meta device shows which results are just renamed, and which tensors the others come from.
        It is repeated with real elements for each such family, when the first of its results is written.
        """
        for name, tensor in state.items():
            if not isinstance(tensor, torch.Tensor) or not (tensor in self.arrays or _has_elements(tensor)):
                raise unwritable(name, f"a {type(tensor).__name__} with no plain elements")
        with torch.no_grad(), Lineage() as lineage:
            results = convert(dict(state))

        @functools.lru_cache(maxsize=1)
        def family_of(founder: int) -> Tensors:
            family_of.cache_clear()  # The one before must go before this one is read.
            given = {k: self.read(v) if lineage.founder(v) == founder else v for k, v in state.items()}
            with torch.no_grad():
                return convert(given)

        def weight(name: str, tensor: torch.Tensor) -> Weight:
            dtype, founder = NAMES[tensor.dtype], lineage.founder(tensor)
            if stored := self.arrays.get(tensor):
                return Weight(dtype, tensor.shape, elements_of(stored, self.checkpoint.files))
            if tensor.is_meta:
                return Weight(dtype, tensor.shape, _Computed(name, lambda: family_of(founder), tensor.nbytes))
            return Weight(dtype, tensor.shape, row_major_bytes(plain(tensor)))

        return {name: weight(name, tensor) for name, tensor in results.items()}


def load_hollow(context: LoadContext, at: Selector) -> Hollow:
    """A model is loaded whole if it saved itself, or if `load` may have to rebuild it for another version."""
    checkpoint, decoder = context.checkpoint, TreeDecoder(context, device="cpu")
    node, depth = checkpoint.find(at, decoder.load)
    if depth < len(at.parts) or version_warning("transformers", context.packages.get("transformers")):
        return Hollow(rebuild(context, at), checkpoint)
    needs, arrays = scan([node]), {}
    views: dict[Hashable, torch.Tensor] = {}
    for each in needs.arrays:
        is_parameter = "parameter" in each or "requires_grad" in each
        if not (each.tag in ("torch.tensor", *SHARDED) and (stored := each.array)):
            continue
        if is_parameter or stored.view or stored.nbytes > _LARGEST_READ:
            tensor = torch.empty(stored.shape, dtype=constant(stored.dtype), device="meta")
            if is_parameter:
                tensor = nn.Parameter(tensor, "requires_grad" in each)
            arrays[decoder.remember(each, views.setdefault(view_of(each) or id(each), tensor))] = stored
    for gap in needs.gaps:
        decoder.remember(gap, Gap())
    return Hollow(decoder.load([node])[0], checkpoint, arrays)


def _has_elements(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) and has_memory(plain(tensor))


@dataclass(frozen=True)
class _Computed:
    name: str
    family: Callable[[], Mapping[str, torch.Tensor]]
    nbytes: int

    def copy_to(self, target: memoryview, start: int) -> None:
        if (tensor := self.family()[self.name]).is_meta:
            raise unwritable(self.name, "made from values that are not at hand")
        copy_part(row_major_bytes(tensor), start, target)
