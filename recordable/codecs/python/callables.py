"""Classes and functions by name, and what is made of them."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Codec, Decoder, Encoder, Unstorable
from recordable.engine.registry import add_variant, codec, variant
from recordable.errors import UntrustedError
from recordable.format.records import Tagged
from recordable.names import full_classname, importable_name, module_name, package_of
from recordable.plugins import load_plugin


def add_for_names(codec: Codec, *names: str) -> None:
    """Let a codec store the functions of these full names, such as the closures that a library makes."""
    add_variant(
        GlobalCodec.tag, codec, lambda obj: f"{module_name(obj)}.{getattr(obj, '__qualname__', '')}" in names
    )


@codec
class GlobalCodec(Codec):
    tag = "global"
    types = (type, types.FunctionType, types.MethodDescriptorType, type(functools.cache(len)))
    takes_subclasses = True
    has_identity = False

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        qualname = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", "it")
        if isinstance(obj, types.FunctionType):
            load_plugin(package_of(module_name(obj)))
        if special := variant(GlobalCodec.tag, obj):
            encoder.delegate(special, obj, node)
        elif name := importable_name(obj):
            node["class"] = encoder.name(obj, name)
        elif qualname.endswith("<lambda>"):
            raise Unstorable("it is a lambda", is_code=True)
        else:
            raise Unstorable(f"{qualname} cannot be imported by its name", is_code=not isinstance(obj, type))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.importer.resolve(node["class"])


@codec
class MethodCodec(GlobalCodec):
    tag = "method"
    types = (types.MethodType, types.BuiltinFunctionType)  # type: ignore[assignment]

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        owner = obj.__self__
        if owner is None or isinstance(owner, types.ModuleType) or importable_name(obj):
            super().encode(obj, encoder.retag(node, GlobalCodec.tag), encoder)
            return
        short = getattr(obj, "__name__", None)  # A method that was bound from a `partial` has none.
        if isinstance(obj, types.MethodType) and (name := importable_name(obj.__func__)):
            node["function"] = {"$": GlobalCodec.tag, "class": encoder.name(obj.__func__, name)}
        elif isinstance(owner, type) and short and getattr(owner, short, None) == obj:
            node["name"] = short
        else:
            raise Unstorable(
                f"the method {short} cannot be imported by its name"
                if short
                else "it is a method with no name",
                is_code=True,
            )
        with encoder.scope(allows_gaps=False):
            node["self"] = encoder.encode(owner, "__self__")

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        owner = decoder.decode(node["self"])
        if "function" in node:
            return types.MethodType(decoder.decode(node["function"]), owner)
        name = f"{full_classname(owner)}.{node['name']}"
        decoder.importer.check([name])
        method = getattr(owner, node["name"])
        if getattr(method, "__self__", None) is not owner or node["name"].startswith("__"):
            raise UntrustedError(f"{name} is not a class method.")
        decoder.importer.check_home(name, method)
        return method

    def live_part(self, live: Any, name: str) -> Any:
        return getattr(live, "__func__" if name == "function" else "__self__", ABSENT)


@codec
class PartialCodec(Codec):
    tag = "partial"
    types = (functools.partial,)

    def encode(self, obj: functools.partial[Any], node: Fields, encoder: Encoder) -> None:
        with encoder.scope(allows_gaps=False):
            node["attributes"] = encoder.encode_fields(self.live_part(obj, "attributes"))
        if extra := self.live_part(obj, "extra"):
            node["extra"] = encoder.encode_dict(extra)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        obj = decoder.remember(node, functools.partial(len))
        fields = decoder.decode_fields(node["attributes"])
        extra = dict(decoder.decode_pairs(node.get("extra", {})))
        obj.__setstate__((fields["func"], fields["args"], fields["keywords"], extra))
        return obj

    def live_part(self, live: Any, name: str) -> Any:
        if name == "attributes":
            return {"func": live.func, "args": live.args, "keywords": live.keywords}
        # What `update_wrapper` copied from the function need not be storable, and changes no result.
        return {key: value for key, value in vars(live).items() if not key.startswith("__")}


@codec
class WeakReferenceCodec(Codec):
    """Only to what is stored anyway, such as a child's reference to its parent."""

    tag = "weakref"
    types = (weakref.ref,)
    has_identity = False

    def encode(self, obj: weakref.ref[Any], node: Fields, encoder: Encoder) -> None:
        if encoder.node_of(obj()) is None:
            raise Unstorable("it is a weak reference to something that is not stored before it")
        node["to"] = encoder.encode_here(obj())

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return weakref.ref(decoder.decode(node["to"]))

    def live_part(self, live: Any, name: str) -> Any:
        return live()
