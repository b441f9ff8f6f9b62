"""Every use of torch's private interface, and of the marks that other libraries leave on its modules.

`test_private.py` fails if one of them changes.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

MODULE_CHILDREN = {"_parameters": "parameters", "_buffers": "buffers", "_modules": "modules"}
"""The dicts in which a module keeps its content, with the fields of a node that they become."""

NON_PERSISTENT = "_non_persistent_buffers_set"

STATE_DICT_VERSIONS = "_metadata"
"""The attribute of a `state_dict` that has each module's version, by which quantized layers pick their keys."""

OPTIMIZER_TRANSIENTS = ("step", "_opt_called", "_zero_grad_profile_name")
"""What schedulers and the profiler patch onto an optimizer."""

LAST_RATES = "_last_lr"
"""Where a scheduler's `state_dict` has the rates that it last set."""

OPTIMIZER_CACHES = ("_numel_cache",)
"""What LBFGS works out from its parameters when it first needs it."""

TENSOR_FLAGS = re.compile(r"_is_(param|buffer|hf_initialized)|_(has_)?dynamo_\w+|_specialize_on")
"""What `Parameter`, `Buffer`, `torch.compile` and transformers note on a tensor. None is part of its value."""

DISPOSABLE_HOOKS = {"_weight_norm_compat_hook"}
"""Names of hooks that need not be stored. This one only renames the keys of `weight_norm`'s deprecated form."""

_HOOK_FLAGS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}
_WRAPPING_MARKS = (
    "_is_torch_compile",
    "_is_fsdp_managed_module",
    "_fsdp_use_orig_params",
    "__composable_api_state_key",
    "_distribute_module_applied",
    "_compile_kwargs",  # Once Lightning is imported, `torch.compile` leaves this.
    "_is_accelerate_prepared",
)
_UNCAST_FORWARD = "_original_forward"
"""Where accelerate keeps a module's `forward`, once it has put one with autocast in its place."""
_DISTRIBUTED = "torch.distributed."
UNNAMED_CHILD = "_checkpoint_wrapped_module"
"""The child of an activation-checkpointing wrapper, whose hooks keep this name out of the `state_dict`."""
FABRIC_WRAPPERS = ("lightning.fabric.wrappers._FabricModule", "lightning_fabric.wrappers._FabricModule")
FABRIC_CHILD = "_original_module"
"""Its other child is the same module, perhaps inside a DDP."""


def _as_dict(table: Any) -> dict[str, Any]:
    """A scripted module's tables only resemble dicts."""
    return table if isinstance(table, dict) else dict(table.items())


def parameters(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._parameters)


def buffers(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def non_persistent_buffers(module: nn.Module) -> dict[str, Any]:
    return {
        name: value for name, value in module._buffers.items() if name in module._non_persistent_buffers_set
    }


def children(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._modules)


def wrapped_child(module: object) -> str | None:
    """The attribute under which a mere wrapper holds the real module."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    activations = sys.modules.get("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        name = "module"
    elif compiler and isinstance(module, compiler.OptimizedModule):
        name = "_orig_mod"
    elif activations and isinstance(module, activations.ActivationWrapper):
        name = UNNAMED_CHILD
    elif is_fabrics_wrapper(module):
        return FABRIC_CHILD
    else:
        return None
    # A subclass with weights of its own is more than a wrapper.
    return name if [each for table in MODULE_CHILDREN for each in vars(module)[table]] == [name] else None


def is_fabrics_wrapper(module: object) -> bool:
    """Its `state_dict` is that of the module inside, with no name in between."""
    return f"{type(module).__module__}.{type(module).__name__}" in FABRIC_WRAPPERS


def is_extra_state(name: str) -> bool:
    """Whether a name in a `state_dict` is that of a module's `get_extra_state`."""
    return name.rpartition(".")[2] == nn.modules.module._EXTRA_STATE_KEY_SUFFIX


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def overrides_load_state_dict(module: nn.Module) -> bool:
    return type(module).load_state_dict is not nn.Module.load_state_dict


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Whether loading this module's own state may involve more than copying it."""
    is_stock = type(module)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
    before, after = (
        [hook for hook in hooks.values() if not is_disposable_hook(hook)]
        for hooks in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    )
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    return not is_stock or len(before) > is_lazy or bool(after)


def may_accept_other_names(module: nn.Module) -> bool:
    """Whether it may take the `state_dict` of an earlier form of itself, as torch's own layers do too."""
    is_overridden = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return is_overridden or bool(module._load_state_dict_pre_hooks)


def is_disposable_hook(hook: Any) -> bool:
    """Besides the listed ones, those of `torch.distributed`: they belong to the job, not to the model."""
    if isinstance(hook, nn.modules.module._WrappedHook):
        hook = hook.hook
    while isinstance(hook, functools.partial):
        hook = hook.func
    owner = type(hook.__self__) if inspect.ismethod(hook) else hook
    is_distributed = str(getattr(owner, "__module__", "")).startswith(_DISTRIBUTED)
    return is_distributed or getattr(hook, "__name__", "") in DISPOSABLE_HOOKS


def _home_of(method: Any) -> str:
    function = getattr(method, "__func__", method)
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__module__", ""))


def is_mark(name: str) -> bool:
    """Whether an attribute of a module only tells how this process has wrapped it."""
    return name.startswith(_WRAPPING_MARKS) or name == _UNCAST_FORWARD


def _is_own_forward(forward: Any, state: dict[str, Any]) -> bool:
    """Libraries replace a module's `forward` for a while, and then put the method back as an attribute."""
    if not (inspect.ismethod(forward) and isinstance(module := forward.__self__, nn.Module)):
        return False
    return forward.__func__ is type(module).forward and module._parameters is state.get("_parameters")


def _unpatched_forward(forward: Any) -> Any:
    """Return the `forward` from before TRL wrapped it with a fused loss, which only its trainers use."""
    while inspect.ismethod(forward):
        is_trls = getattr(forward, "__globals__", {}).get("__name__", "").startswith("trl.")
        inner = inspect.getclosurevars(forward).nonlocals.get("original_forward") if is_trls else None
        if inner is None:
            break
        forward = inner
    return forward


def without_disposables(state: dict[str, Any]) -> dict[str, Any]:
    """A module's state, less the hooks that need not be stored and the marks that sharding and compiling leave."""
    state = {name: value for name, value in state.items() if not name.startswith(_WRAPPING_MARKS)}
    if "forward" in state:
        state["forward"] = _unpatched_forward(state.pop(_UNCAST_FORWARD, state["forward"]))
        if _is_own_forward(state["forward"], state):
            del state["forward"]
    if "extra_repr" in state and _home_of(state["extra_repr"]).startswith("torchao."):
        # It only describes a quantized weight, and as a gap would stand in the way of `load`.
        del state["extra_repr"]
    for name, hooks in list(state.items()):
        if is_hook_table(name) and isinstance(hooks, dict) and any(map(is_disposable_hook, hooks.values())):
            state[name] = kept = OrderedDict(
                item for item in hooks.items() if not is_disposable_hook(item[1])
            )
            for flags in (each for each, table in _HOOK_FLAGS.items() if table == name and each in state):
                state[flags] = OrderedDict(item for item in state[flags].items() if item[0] in kept)
    return state


def is_older_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
    return bool(fsdp and isinstance(module, fsdp.FullyShardedDataParallel))


def class_before_sharding(cls: type) -> type:
    """FSDP gives a module a generated class, whose bases are its own mixin and the real class."""
    mixin, *others = cls.__bases__
    is_torchs = mixin.__module__.startswith(_DISTRIBUTED)
    is_mixin = is_torchs and mixin.__name__ in ("FSDPModule", "ReplicateModule")
    return others[0] if is_mixin and others else cls


def is_parametrized(module: nn.Module) -> bool:
    return type(module).__module__ == parametrize.__name__ and "parametrizations" in children(module)


def stored_class(module: nn.Module) -> Any:
    """The class that it had before parametrizing or sharding gave it a generated one."""
    cls = parametrize.type_before_parametrizations(module) if is_parametrized(module) else type(module)
    return class_before_sharding(cls)


def is_hook_table(name: str) -> bool:
    return name.startswith("_") and "_hooks" in name


def reserve_hook_ids(state: dict[str, Any]) -> None:
    """Without this, the next hook to be registered could take a restored one's id, and replace it."""
    for name, hooks in state.items():
        if is_hook_table(name) and isinstance(hooks, dict):
            ids = [key + 1 for key in hooks if type(key) is int]
            RemovableHandle.next_id = max([RemovableHandle.next_id, *ids])


def without_dead_tables(handle_state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A handle's `__getstate__` gives None for a table of flags that is gone, which `__setstate__` refuses."""
    hooks, key, *extras = handle_state
    return hooks, key, *(tuple(table for table in each if table is not None) for each in extras)


def parametrize_again(module: nn.Module, names: Iterable[str]) -> None:
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


def state_dict_versions(state: object) -> dict[str, Any]:
    return getattr(state, STATE_DICT_VERSIONS, {})


def set_state_dict_versions(state: Any, versions: dict[str, Any]) -> None:
    setattr(state, STATE_DICT_VERSIONS, versions)


def mark_as_scheduled(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers patch `step` to warn about a wrong order of calls. A loaded pair needs no such warning."""
    reference, unbound = weakref.ref(optimizer), type(optimizer).step

    @functools.wraps(unbound)
    def step(*arguments: Any, **keywords: Any) -> Any:
        return unbound(reference(), *arguments, **keywords)  # type: ignore[arg-type]

    vars(step)["_wrapped_by_lr_sched"] = vars(optimizer)["_opt_called"] = True
    vars(optimizer).setdefault("step", step)


def is_patched_step(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def as_subclass(cls: type[torch.Tensor], tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange what two tensors point at. Their classes and attributes stay, and so do references to them."""
    torch._C._swap_tensor_impl(first, second)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """What `nn.Parameter` does to a subclass, without the `detach` that would drop its attributes."""
    if not isinstance(tensor, nn.Parameter):
        vars(tensor)["_is_param"] = True


def has_storage(tensor: torch.Tensor) -> bool:
    """The tensors inside `vmap` and `torch.func.grad` have none."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's tensors of zeros, which claim a storage but have no memory."""
    return bool(tensor._is_zerotensor())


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


def is_consolidated(zero: Any) -> bool:
    """Whether a `ZeroRedundancyOptimizer` has gathered all ranks' state on this one."""
    return bool(zero._all_state_dicts)


def parameters_if_built(module: nn.Module) -> dict[str, Any]:
    """For a module whose constructor may not have run."""
    return dict(vars(module).get("_parameters", {}))
