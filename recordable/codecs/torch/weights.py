"""Which tensors are a model's weights. A distributed save must not drop a weight that differs between ranks."""

from __future__ import annotations

import gc
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from recordable.checkpoint.plan import Part
from recordable.codecs.torch import private
from recordable.codecs.torch.memory import has_memory, is_ordinary, plain, row_major_bytes
from recordable.codecs.torch.shards import local_elements

K = TypeVar("K")


def bytes_of_parameter(value: object) -> Part | None:
    if isinstance(value, nn.Parameter) and is_ordinary(value) and has_memory(plain(value)):
        return row_major_bytes(plain(value).detach())
    return None


def first_weight(tensors: Mapping[K, Any]) -> K | None:
    """Return the key of a parameter, or of a tensor over one's memory, as the entries of a `state_dict` are."""
    for key, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            return key
    storages = {_storage(each): key for key, each in tensors.items() if each.ndim}
    if storages.keys() <= {None}:
        return None
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    weights = (weight for module in modules for weight in private.parameters_if_built(module).values())
    return next((storages[each] for each in filter(None, map(_storage, weights)) if each in storages), None)


def memory_of(tensor: Any) -> Hashable:
    """Return what is equal for a parameter and the entries of a `state_dict` that stand for it."""
    if (storage := _storage(tensor)) is None:
        return id(tensor)
    return storage, plain(local_elements(tensor)).storage_offset(), tuple(tensor.shape)


def _storage(tensor: Any) -> int | None:
    if not isinstance(tensor, torch.Tensor):
        return None
    local = local_elements(tensor)
    return id(plain(local).untyped_storage()) if is_ordinary(local) and private.has_storage(local) else None
