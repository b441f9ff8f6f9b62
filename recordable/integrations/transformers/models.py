"""Models and their layers, rebuilt structurally like any other module."""

from __future__ import annotations

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from recordable.codecs.python.custom_save import saves_itself
from recordable.codecs.torch.modules import ModuleCodec
from recordable.codecs.torch.private import DISPOSABLE_HOOKS
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder
from recordable.engine.registry import add
from recordable.format.records import Tagged
from recordable.integrations._offload import refuse_offloaded
from recordable.integrations.transformers import private
from recordable.names import module_name, package_of


class ModelCodec(ModuleCodec):
    tag = "transformers.module"
    types = (PreTrainedModel,)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if isinstance(obj, PreTrainedModel):
            refuse_offloaded(obj)
        super().encode(obj, node, encoder)

    def module_state(self, obj: Any) -> Any:
        state = super().module_state(obj)
        return private.without_transients(state) if isinstance(state, dict) else state

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        module = super().decode(node, decoder)
        private.do_what_init_does(module)
        return module


def _is_layer(cls: type) -> bool:
    packages = {package_of(module_name(base)) for base in cls.__mro__}
    return issubclass(cls, nn.Module) and "transformers" in packages and not saves_itself(cls)


add(ModelCodec(), when=_is_layer)
DISPOSABLE_HOOKS.add(private.CAPTURING_HOOK)
