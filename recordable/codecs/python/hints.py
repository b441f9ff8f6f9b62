"""Type hints, which config libraries keep beside their values."""

from __future__ import annotations

import functools
import operator
import types
import typing
from typing import Any

from recordable.codecs.python.callables import add_for_names
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Unstorable
from recordable.engine.registry import Priority, route
from recordable.format.records import Tagged

_NAMED: dict[str, Any] = {"NoneType": types.NoneType} | {
    name: getattr(typing, name)
    for name in (
        *("Any", "Union", "Optional", "Literal", "Callable", "Type", "List", "Tuple", "Dict", "Set"),
        *("FrozenSet", "Sequence", "Mapping", "Iterable"),
    )
}


class HintCodec(Codec):
    tag = "hint"
    has_identity = False

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        with encoder.scope(allows_gaps=False):
            if name := next((name for name, each in _NAMED.items() if each is obj), None):
                node["name"] = name
            elif isinstance(obj, types.UnionType):
                node["either"] = encoder.encode_items(typing.get_args(obj))
            elif isinstance(obj, types.GenericAlias):
                node["subscript"] = encoder.encode_items([obj.__origin__, obj.__args__])
            elif typing.get_args(obj):
                node["subscript"] = encoder.encode_items(obj.__reduce__()[1])
            else:
                raise Unstorable(f"it is {obj!r}, which is none of the common type hints")

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        if "name" in node:
            return _NAMED[node["name"]]
        if "either" in node:
            return functools.reduce(operator.or_, decoder.decode(node["either"]))
        generic, arguments = decoder.decode(node["subscript"])
        return generic[arguments]

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live == loaded)


def _is_hint_type(cls: type) -> bool:
    """The metaclasses of `typing` also belong to users' protocols, which are stored as any class is."""
    is_typings = getattr(cls, "__module__", "") == "typing" and not issubclass(cls, type)
    return is_typings or issubclass(cls, types.GenericAlias | types.UnionType)


route(HintCodec(), when=_is_hint_type, priority=Priority.RULE)
add_for_names(HintCodec(), "builtins.NoneType", "typing.Any")
