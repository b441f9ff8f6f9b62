"""Which device an optimizer wants its step counts on."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import ASGD, Optimizer

_COUNTS = ("step", "mu_product")


def place_counts(optimizer: Optimizer) -> None:
    """They are on the CPU unless a kernel reads them, since each step would have to wait for the device."""
    for group in getattr(optimizer, "param_groups", ()):
        if not _follows_torch(optimizer, group):
            continue
        is_read_by_kernels = group.get("capturable") or group.get("fused") or isinstance(optimizer, ASGD)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key in _COUNTS:
                if isinstance(count := state.get(key), torch.Tensor) and not count.is_meta:
                    state[key] = count.to(parameter.device if is_read_by_kernels else "cpu")


def _follows_torch(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Another library's optimizer may keep its counts anywhere."""
    return type(optimizer).step.__module__.startswith("torch.optim.") or "capturable" in group
