"""The module's weights inside Lightning's checkpoint dict, wherever its hooks have put them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch

from recordable.codecs.torch.memory import has_addresses, is_ordinary


def linked(checkpoint: dict[str, Any], module: Any) -> dict[str, Any]:
    """With the module's very tensors, so that an edit to the loaded module is not undone by `fit`."""
    return _replaced(checkpoint, module, lambda tensor: tensor)


def unlinked(checkpoint: dict[str, Any], module: Any) -> dict[str, Any]:
    """With copies of them, since a callback may load other weights into the module before it reads these."""
    return _replaced(checkpoint, module, lambda tensor: tensor.detach().clone())


def _replaced(checkpoint: dict[str, Any], module: Any, by: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    own = {key: each for each in (*module.parameters(), *module.buffers()) if (key := _memory(each))}
    result = dict(checkpoint)
    for name, entry in checkpoint.items():
        if not isinstance(entry, dict):
            continue
        if found := {key: by(own[_memory(each)]) for key, each in entry.items() if _memory(each) in own}:
            result[name] = copy.copy(entry)
            result[name].update(found)
    return result


def _memory(value: object) -> Hashable:
    if isinstance(value, torch.Tensor) and is_ordinary(value) and has_addresses(value) and value.numel():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return None
