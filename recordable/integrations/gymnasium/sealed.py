"""Classes that load with default trust only through their codec, which drops or checks the names in their state.

Their nodes give a `type`, which is looked up here. `trust/allowlist.py` compares this with the other ways.
"""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder
from recordable.engine.registry import codec, codec_by_type, lacks_package
from recordable.format.records import Tagged
from recordable.names import full_classname, package_of
from recordable.plugins import load_plugin

TAG = "gymnasium.object"

_sealed: dict[str, type] = {}


def seal(*classes: type) -> None:
    _sealed.update((full_classname(cls), cls) for cls in classes)


def encode_class(cls: type, node: Fields, encoder: Encoder) -> bool:
    """Name the class in the node if it is sealed, and return whether it is."""
    if _sealed.get(name := full_classname(cls)) is not cls:
        return False
    encoder.retag(node, TAG)["type"] = name
    encoder.context.packages.update((package_of(TAG), package_of(name)))
    return True


@codec
class SealedCodec(Codec):
    tag = TAG

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = _class_of(node, decoder)
        writer = codec_by_type(cls)
        assert isinstance(writer, ObjectCodec)
        writer.fill(obj := decoder.remember(node, object.__new__(cls)), node, decoder)
        return obj


def _class_of(node: Tagged, decoder: Decoder) -> Any:
    """One that an alias has put in its place, or that a later release has sealed, is checked like any other."""
    name = decoder.importer.renamed(node["type"])
    try:
        load_plugin(package_of(name))
    except ImportError as error:
        raise lacks_package(package_of(name), error, node, decoder.context.packages) from error
    return _sealed.get(name) or decoder.importer.resolve_class(node["type"])
