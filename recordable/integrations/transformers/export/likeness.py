"""How a stored model differs from the one that `from_pretrained` would build from its config."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from recordable.codecs.torch.wrappers import Weights
from recordable.errors import UnsupportedError
from recordable.integrations.transformers.closures import require_grads
from recordable.integrations.transformers.export import private
from recordable.integrations.transformers.offline import offline, without_code
from recordable.logs import warn
from recordable.names import full_classname
from recordable.tools.export.hollow import Gap, Hollow
from recordable.tools.export.names import MODEL

_HARMLESS = re.compile(
    r"_.*|training|p|.*(drop|checkpointing|cached|debug|implementation|sdpa|flash).*|name_or_path|loss_type"
    r"|padding_idx|(pad|bos|eos)_token_id|vocab_size|num_labels|use_cache"
)
"""Attributes that serve training or choose a kernel, that a call sets, or that repeat a size or a token."""

_KERNEL = re.compile(r"transformers\..*(Sdpa\w*|Flash(Self)?Attention2)")
"""Some models have a subclass of their attention for each kernel, which `from_pretrained` chooses anew."""


def as_reopened(model: Any, folder: Path) -> Any:
    """Write the model's config, and return what `from_pretrained` builds from that, on the meta device."""
    cls, config = type(model), model.config
    config.dtype, config.architectures = str(model.dtype).removeprefix("torch."), [cls.__name__]
    config.save_pretrained(folder)
    private.write_custom_code(model, folder)
    keywords = {}
    if "add_pooling_layer" in inspect.signature(cls).parameters and getattr(model, "pooler", ...) is None:
        warn(f"This {cls.__name__} has no pooler, so pass add_pooling_layer=False to `from_pretrained`.")
        keywords["add_pooling_layer"] = False
    with offline(), ExitStack() as guards:
        config = type(config).from_pretrained(folder, attn_implementation="eager")
        try:
            guards.enter_context(without_code(config))
        except ValueError as error:
            raise UnsupportedError(
                f"This {cls.__name__} cannot be exported to a folder. Its config is not safe to build: {error}.",
                remedy=f"Load it and call `save_pretrained`, or export the weights to a file, such as {MODEL}.",
            ) from None
        with torch.device("meta"):
            return cls(config, **keywords)


def differences(stored: Weights, built: Weights, hollow: Hollow) -> list[str]:
    """List the differences that would change results. If layers were swapped, list only those, as the cause."""
    pairs = {
        prefix: (stored.modules.get(prefix), built.modules.get(prefix))
        for prefix in stored.modules | built.modules
    }
    swapped = [prefix for prefix, (ours, theirs) in pairs.items() if _kind(ours) != _kind(theirs)]
    if swapped:
        return [
            _contrast(prefix[:-1], *(each is not None and type(each).__name__ for each in pairs[prefix]))
            for prefix in swapped
            if not any(prefix.startswith(outer) for outer in swapped if outer != prefix)
        ]
    shapes = [
        {name: f"of shape {[*each.shape]}" for name, each in side.values.items()} for side in (stored, built)
    ]
    return [
        _contrast(name, *both)
        for name in shapes[0] | shapes[1]
        if len(set(both := [each.get(name) for each in shapes])) > 1
    ] or [
        difference
        for prefix, (ours, theirs) in pairs.items()
        for difference in (
            *_other_settings(prefix, ours, theirs),
            *_other_rotations(prefix, ours, theirs, hollow),
        )
    ]


def dropped_code(stored: Weights, built: Weights) -> list[str]:
    """Hooks and patched methods. They may only watch, or do the same faster, so they are no error."""
    return [
        f"the hooks or the patched `forward` of {prefix[:-1] or 'the model'}"
        for prefix, module in stored.modules.items()
        if _added_code(module) > _added_code(built.modules[prefix])
    ]


def _added_code(module: nn.Module) -> int:
    return sum(hook is not require_grads for hook in private.forward_hooks(module)) + (
        "forward" in vars(module)
    )


def _kind(module: object) -> str:
    return next(name for name in map(full_classname, type(module).__mro__) if not _KERNEL.fullmatch(name))


def _contrast(name: str, stored: object, built: object) -> str:
    return f"{name} is {stored or 'absent'}, where it would be {built or 'absent'}"


def _other_settings(prefix: str, stored: Any, built: Any) -> Iterator[str]:
    for name in sorted(vars(stored).keys() & vars(built).keys()):
        ours, theirs = _setting(vars(stored)[name]), _setting(vars(built)[name])
        if ... not in (ours, theirs) and ours != theirs and not _HARMLESS.fullmatch(name):
            yield _contrast(prefix + name, repr(ours), repr(theirs))


def _setting(value: object) -> object:
    """What can be compared of an attribute; an ellipsis if nothing can."""
    if isinstance(value, list | tuple):
        return items if ... not in (items := [*map(_setting, value)]) else ...
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return value.__name__
    return value if isinstance(value, int | float | str | Gap | None) else ...


def _other_rotations(prefix: str, stored: Any, built: Any, hollow: Hollow) -> Iterator[str]:
    """No file holds the frequencies of RoPE. The two kinds named here change them with the input's length."""
    is_rope = hasattr(built, "inv_freq") and hasattr(built, "config") and hasattr(built, "rope_type")
    if is_rope and not re.search("dynamic|longrope", str(built.rope_type)):
        ours, theirs = hollow.read(stored.inv_freq).float(), type(built)(built.config).inv_freq
        # The stored ones may have been cast with the model.
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), rtol=1e-2, atol=1e-7):
            yield f"{prefix}inv_freq has other frequencies"
