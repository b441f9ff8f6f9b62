"""Every use of torch's private interface. `test_private.py` fails if one of them changes."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

MODULE_CHILDREN = {"_parameters": "parameters", "_buffers": "buffers", "_modules": "modules"}
"""The dicts in which a module keeps its content, with the fields of a node that they become."""

OPTIMIZER_TRANSIENTS = ("step", "_opt_called", "_zero_grad_profile_name")
"""What schedulers and the profiler patch onto an optimizer."""


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> dict[str, Any]:
    return {
        name: value for name, value in module._buffers.items() if name in module._non_persistent_buffers_set
    }


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def wrapped_child(module: object) -> str | None:
    """The attribute under which a mere wrapper holds the real module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if compiler and isinstance(module, compiler.OptimizedModule) else None


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Whether loading this module's own state may involve more than copying it."""
    is_stock = type(module)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
    hooks = [hook for hook in module._load_state_dict_pre_hooks.values() if not is_disposable_hook(hook)]
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    return not is_stock or len(hooks) > is_lazy or bool(module._load_state_dict_post_hooks)


def is_disposable_hook(hook: object) -> bool:
    """`weight_norm` adds a local function that only renames the keys of its deprecated form."""
    return getattr(hook, "__name__", "") == "_weight_norm_compat_hook"


def is_hook_table(name: str) -> bool:
    return name.startswith("_") and "_hooks" in name


def reserve_hook_ids(state: dict[str, Any]) -> None:
    """Without this, the next hook to be registered could take a restored one's id, and replace it."""
    for name, hooks in state.items():
        if is_hook_table(name) and isinstance(hooks, dict):
            ids = [key + 1 for key in hooks if type(key) is int]
            RemovableHandle.next_id = max([RemovableHandle.next_id, *ids])


def parametrize_again(module: nn.Module, names: Iterable[str]) -> None:
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


def state_dict_versions(state: object) -> dict[str, Any]:
    return getattr(state, "_metadata", {})


def set_state_dict_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


def mark_as_scheduled(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers patch `step` to warn about a wrong order of calls. A loaded pair needs no such warning."""
    vars(optimizer)["_opt_called"] = True


def as_subclass(cls: type[torch.Tensor], tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def has_own_dispatch(cls: type) -> bool:
    """Whether a tensor subclass keeps its elements somewhere else than in its own storage."""
    return getattr(cls, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


def sparse_coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor._indices(), tensor._values()]


def empty_quantized(
    shape: list[int], dtype: torch.dtype, scale: Any, zero: Any, axis: int | None
) -> torch.Tensor:
    if axis is None:
        return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, dtype=dtype, device="cpu")
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scale.cpu(), zero_points=zero.cpu(), axis=axis, dtype=dtype, device="cpu"
    )


def tensor_function_names() -> list[str]:
    return [name for name in dir(torch._C._VariableFunctions) if not name.startswith("_")]
