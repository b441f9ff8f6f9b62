"""Gradient checkpointing leaves local functions in a model. They come back as named ones that do the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from recordable.integrations._stand_ins import stand_in
from recordable.integrations.transformers import private


def require_grads(module: object, inputs: object, output: torch.Tensor) -> None:
    output.requires_grad_(True)


def offloading_checkpoint(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    device = torch.accelerator.current_accelerator(check_available=True)
    with save_on_cpu(pin_memory=device is not None, device_type=device.type if device else "cpu"):
        return checkpoint(function, *args, **keywords)


stand_in("transformers.require_grads", require_grads, private.REQUIRE_GRADS_HOOK)
stand_in("transformers.offloading_checkpoint", offloading_checkpoint, private.OFFLOADING_CHECKPOINT)
