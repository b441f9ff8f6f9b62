"""Types that are supported through a pair of functions: the extension point for users and integrations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from recordable.codecs.python.stateful import StatefulCodec, can_load_state, match_state_dict
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher, Unstorable, has_state_dict
from recordable.engine.live import are_equal
from recordable.engine.plan import Build, Update, Value
from recordable.engine.registry import Priority, add, codec, codec_for, route
from recordable.errors import RebuildError, UnsupportedError
from recordable.format import layout
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.names import full_classname, module_name, package_of, stored_package_of
from recordable.paths import TreePath

T = TypeVar("T")

_registered: dict[tuple[str | None, str], RegisteredCodec] = {}
"""By the package of the stored code that registered it, or None for the program, and by the type's name."""


@dataclass(frozen=True)
class Attachment:
    """Data that becomes a file of its own in the record's folder, for other tools to read."""

    name: str
    data: bytes | bytearray | memoryview


@codec
class AttachmentCodec(Codec):
    tag = "attachment"
    types = (Attachment,)

    def encode(self, obj: Attachment, node: Fields, encoder: Encoder) -> None:
        if not layout.is_safe_path(obj.name):
            raise Unstorable(f"{obj.name!r} is not a name that other systems can hold")
        node["name"], node["file"] = obj.name, encoder.attach(obj.name, obj.data)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return Attachment(node["name"], node.record.read(node["file"]))


class Converter(StatefulCodec):
    """Stores an object as the data that `to_data` turns it into."""

    def to_data(self, obj: Any) -> Any:
        raise NotImplementedError

    def from_data(self, data: Any, version: int) -> Any:
        raise NotImplementedError

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["type"] = full_classname(type(obj))
        encoder.context.packages.add(package_of(module_name(type(obj))))
        with encoder.scope(allows_gaps=None if has_state_dict(obj) else False, splits_records=False):
            data = self.to_data(obj)
            if data is obj:
                raise UnsupportedError(
                    f"The `encode` registered for {node['type']} returned its argument.",
                    remedy="Return the data that `decode` needs, such as a dict of its attributes.",
                )
            with encoder.ingredients_of(obj):
                node["data"] = encoder.encode_here(data)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return self.from_data(decoder.decode(node["data"]), node.version)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if can_load_state(live):
            return match_state_dict(live, node, path, matcher)
        if not has_tag(node, self.tag) or not self.can_refill(live, node):
            return matcher.replace(live, node, path)
        matcher.pair(live, node, path)
        return matcher.add(Update(path, live, self.refill, (Build(node.with_fields()),)))

    def live_part(self, live: Any, name: str) -> Any:
        return self.to_data(live) if name == "data" else super().live_part(live, name)

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return are_equal(self.to_data(live), self.to_data(loaded))

    def can_refill(self, live: Any, node: Tagged) -> bool:
        """Whether `refill` can make the live object equal to the stored one. Otherwise it is replaced."""
        return False

    def refill(self, live: Any, loaded: Any) -> None:
        vars(live).clear()
        vars(live).update(vars(loaded))


class RegisteredCodec(Converter):
    """All registered types share a tag, so their nodes carry the type's name and its version."""

    tag = "registered"

    def __init__(self, *types: type, functions: Any = None, data_version: int = 1) -> None:
        self.types, self._functions, self._data_version = types, functions, data_version

    def to_data(self, obj: Any) -> Any:
        return self._functions[0](obj)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["version"] = self._data_version
        encoder.context.registered_types[full_classname(type(obj))] = type(obj)
        super().encode_structure(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        name = decoder.importer.renamed(node["type"])
        package = decoder.importer.stored_package(name)
        if (owner := _registered.get((package, name)) or _registered.get((None, name))) is None:
            raise RebuildError(
                f"{name} was saved through `recordable.register`.", remedy="Call that before loading."
            )
        if node["version"] > owner._data_version:
            raise UnsupportedError(
                f"{name} was saved in version {node['version']}, and version {owner._data_version} is registered.",
                remedy="Upgrade the code that registers it.",
            )
        return owner.build(decoder.decode(node["data"]), node)

    def build(self, data: Any, node: Tagged) -> Any:
        return self._functions[1](data, node["version"])


REGISTERED_AS: dict[type, type[RegisteredCodec]] = {object: RegisteredCodec}
"""The codec for the registered subclasses of a class. Tensors have their own, since they are filled in place."""


def register(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any, int], T], *, version: int = 1
) -> None:
    """Add support for a type that cannot be stored otherwise. The loading program must register it too.

    Args:
        cls: The type. Its subclasses are not included.
        encode: `encode(obj)` returns the object's data: anything that can be stored, tensors included.
        decode: `decode(data, version)` builds the object from that data. It gets the `version` that was
            registered when the data was saved.
        version: Increase it when the form of the data changes. A program that registers a lower version
            refuses the checkpoint.

    Raises:
        TypeError: `cls` is not a class, or `encode` or `decode` is not callable.
        ValueError: `version` is below 1, or `cls` is a basic type such as `int`, `str`, `list` or `dict`.

    Example:
        >>> from ipaddress import IPv4Network
        >>> recordable.register(IPv4Network, str, lambda text, version: IPv4Network(text))
        >>> recordable.loads(recordable.dumps(IPv4Network("10.0.0.0/8")))
        IPv4Network('10.0.0.0/8')
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise TypeError("`register` takes a class, then the functions that encode and decode its instances.")
    if type(version) is not int or version < 1:
        raise ValueError(f"`version` is a whole number from 1 on, not {version!r}.")
    if cls in (object, type, bool, int, float, str, bytes, list, tuple, dict, type(None)):
        raise ValueError(f"The format is built of {cls.__name__}, so it cannot be registered.")
    codec_for(cls)  # This loads the plugins of its bases.
    kind = next(REGISTERED_AS[base] for base in cls.__mro__ if base in REGISTERED_AS)
    package = stored_package_of(cls) or stored_package_of(encode) or stored_package_of(decode)
    made = kind(cls, functions=(encode, decode), data_version=version)
    _registered[package, full_classname(cls)] = made
    programs = _registered.get((None, full_classname(cls)), made)
    if programs is made or programs.types != made.types:  # Stored code takes no type over from the program.
        route(made, priority=Priority.REGISTERED)


add(RegisteredCodec())
