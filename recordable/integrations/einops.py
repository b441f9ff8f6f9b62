"""einops: its layers for torch, and its functions, which models keep in a `partial`."""

from __future__ import annotations

from typing import Any

from einops.layers.torch import Rearrange, Reduce

from recordable.codecs.torch import private
from recordable.codecs.torch.modules import ModuleCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Unstorable
from recordable.engine.registry import route
from recordable.trust.allowlist import allow

__all__: list[str] = []


class PatternLayerCodec(ModuleCodec):
    """The state of these layers is their pattern alone, so one that has hooks would come back without them."""

    types = (Rearrange, Reduce)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        attributes = private.without_disposables(vars(obj))
        hooked = {name for name, value in attributes.items() if private.is_hook_table(name) and value}
        if hooked - self.module_state(obj).keys():
            raise Unstorable(f"einops leaves the hooks out of a {type(obj).__name__}")
        super().encode_structure(obj, node, encoder)


route(PatternLayerCodec())

allow(
    "einops",
    r"layers\.torch\.(Rearrange|Reduce|EinMix)",
    r"einops\.(rearrange|reduce|repeat|einsum)",
    r"packing\.(pack|unpack)",
)
