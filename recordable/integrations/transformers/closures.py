"""Gradient checkpointing leaves local functions in a model. They come back as named ones that do the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from recordable.codecs.python.callables import add_for_names
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder
from recordable.format.records import Tagged
from recordable.integrations.transformers import private


def require_grads(module: object, inputs: object, output: torch.Tensor) -> None:
    output.requires_grad_(True)


def offloading_checkpoint(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    device = torch.accelerator.current_accelerator(check_available=True)
    with save_on_cpu(pin_memory=device is not None, device_type=device.type if device else "cpu"):
        return checkpoint(function, *args, **keywords)


class StandInCodec(Codec):
    has_identity = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.tag, self._function = f"transformers.{function.__name__}", function

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        """The tag says it all."""

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return self._function


def _stand_in(function: Callable[..., Any], original: str) -> None:
    add_for_names(StandInCodec(function), original, f"{__name__}.{function.__name__}")


_stand_in(require_grads, private.REQUIRE_GRADS_HOOK)
_stand_in(offloading_checkpoint, private.OFFLOADING_CHECKPOINT)
