"""RNNs, whose weights cuDNN wants in one buffer."""

from __future__ import annotations

from typing import Any

from torch import nn

from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.registry import route
from recordable.format.records import Tagged


class RecurrentCodec(ModuleCodec):
    types = (nn.RNNBase,)

    def finish_loading(self, module: Any, node: Tagged) -> None:
        """Each weight is stored under its own name. Left apart, they would be gathered anew at every call."""
        if any(each.is_cuda for each in module.parameters()):
            module.flatten_parameters()


route(RecurrentCodec())
