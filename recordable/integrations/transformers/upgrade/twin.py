"""What the installed constructor builds from a stored config, with no memory for its weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from recordable.codecs.torch.values import constant
from recordable.integrations.transformers import private
from recordable.integrations.transformers.offline import configs_in, offline, without_code
from recordable.integrations.transformers.upgrade.layers import Layer

_BUILT_IN = ("eager", "sdpa", "batched_mm", "grouped_mm")
_MAIN_DTYPES = ("float32", "float16", "bfloat16", "float64")


class _WeightsOnMeta(TorchFunctionMode):
    """Layers allocate their weights with `torch.empty`. What they compute, such as RoPE's frequencies, is real."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta = {"device": "meta"} if function is torch.empty else {}
        return function(*args, **(kwargs or {}) | on_meta)


def build_twin(cls: Any, config: Any, stored: Layer) -> Any:
    """The config is left with the default for a kernel that has to be imported or fetched, or is now refused."""
    with without_code(config), offline(), _default_dtype(_main_dtype(stored)), _WeightsOnMeta():
        try:
            twin = cls(_with_kernels(config, _BUILT_IN))
        except ValueError:
            twin = cls(_with_kernels(config, ("eager",)))
        if not any(True for _ in twin.children()):  # An abstract base leaves this to its subclasses.
            twin.post_init()
    return twin


def _with_kernels(config: Any, allowed: tuple[str, ...]) -> Any:
    for each in configs_in(config):
        for name in private.IMPLEMENTATIONS:
            if vars(each).get(name) not in (None, *allowed):
                vars(each)[name] = None
    return config


def _main_dtype(stored: Layer) -> torch.dtype:
    counts = Counter(each.get("dtype") for each in stored.weights().values())
    dtype: torch.dtype = constant(max(_MAIN_DTYPES, key=counts.__getitem__))
    return dtype


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
