"""The closures that `AveragedModel` is usually given, stored as the call that makes them."""

from __future__ import annotations

import inspect
from typing import Any

from torch.optim import swa_utils

from recordable.codecs.python.callables import add_for_names
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder
from recordable.format.records import Tagged

_MAKERS = {
    name: getattr(swa_utils, name)
    for name in ("get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn")
}


class AveragingCodec(Codec):
    tag = "torch.averaging"

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["maker"] = obj.__qualname__.partition(".")[0]
        captured = inspect.getclosurevars(inspect.unwrap(obj)).nonlocals
        names = inspect.signature(_MAKERS[node["maker"]]).parameters
        node["arguments"] = encoder.encode_fields({name: captured[name] for name in names})

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return _MAKERS[node["maker"]](**decoder.decode_fields(node["arguments"]))


add_for_names(AveragingCodec(), *(f"{swa_utils.__name__}.{make().__qualname__}" for make in _MAKERS.values()))
