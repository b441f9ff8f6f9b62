"""The recipes that `gymnasium.make` follows. Their entry points are names that it will import and call."""

from __future__ import annotations

from typing import Any

from gymnasium.envs.registration import EnvSpec, WrapperSpec

from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder
from recordable.engine.registry import route
from recordable.format.records import Tagged
from recordable.integrations.gymnasium import sealed
from recordable.names import full_classname


class SpecCodec(ObjectCodec):
    types = (EnvSpec, WrapperSpec)
    takes_subclasses = False
    also_matches = (sealed.TAG,)

    def encode_class(self, cls: type, node: Fields, encoder: Encoder) -> None:
        sealed.encode_class(cls, node, encoder)

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        super().fill(obj, node, decoder)
        importer, name = decoder.importer, full_classname(type(obj))
        if node.tag == sealed.TAG and not (importer.is_supplied(name) or importer.is_trusted(name)):
            for entry_point in (obj.entry_point, getattr(obj, "vector_entry_point", None)):
                if isinstance(entry_point, str):
                    importer.resolve(entry_point.replace(":", "."))


sealed.seal(*SpecCodec.types)
route(SpecCodec())
