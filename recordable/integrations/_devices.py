"""Modules that keep their device in an attribute, as those of Lightning and torchmetrics do."""

from __future__ import annotations

from typing import Any

import torch

from recordable.codecs.torch.devices import device_for
from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.codec import Decoder
from recordable.format.records import Tagged


class DeviceNoteCodec(ModuleCodec):
    """After a load, `_device` has to name the device that the tensors went to."""

    def __init__(self, tag: str, base: type) -> None:
        self.tag, self.types = tag, (base,)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        module = super().decode(node, decoder)
        if "_device" in vars(module):
            module._device = torch.device(device_for(str(module._device), decoder))
        return module
