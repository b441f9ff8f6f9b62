"""Classes and functions by name, and what is made of them."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

from recordable.checkpoint.records import Tagged
from recordable.engine.codec import Codec, Unstorable, add, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.errors import UntrustedError
from recordable.families import load_family
from recordable.names import full_classname, importable_name, module_name, package_of

_by_name: dict[str, Codec] = {}


def add_for_names(codec: Codec, *names: str) -> None:
    """Let a codec store the functions of these full names, such as the closures that a library makes."""
    add(codec)
    _by_name.update(dict.fromkeys(names, codec))


@codec
class GlobalCodec(Codec):
    tag = "global"
    types = (type, types.FunctionType, types.MethodDescriptorType, type(functools.cache(len)))
    takes_subclasses = True
    has_identity = False

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        qualname = getattr(obj, "__qualname__", "it")
        if isinstance(obj, types.FunctionType):
            load_family(package_of(module_name(obj)))
        if special := _by_name.get(f"{module_name(obj)}.{qualname}"):
            encoder.delegate(special, obj, node)
        elif name := importable_name(obj):
            node["class"] = encoder.name(obj, name)
        elif qualname.endswith("<lambda>"):
            raise Unstorable("it is a lambda")
        else:
            raise Unstorable(f"{qualname} cannot be imported by its name")

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.importer.resolve(node["class"])


@codec
class MethodCodec(GlobalCodec):
    tag = "method"
    types = (types.MethodType, types.BuiltinFunctionType)  # type: ignore[assignment]

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        owner = obj.__self__
        if owner is None or isinstance(owner, types.ModuleType) or importable_name(obj):
            node["$"] = GlobalCodec.tag
            super().encode(obj, node, encoder)
            return
        if isinstance(obj, types.MethodType) and (name := importable_name(obj.__func__)):
            node["function"] = {"$": GlobalCodec.tag, "class": encoder.name(obj.__func__, name)}
        elif isinstance(owner, type) and getattr(owner, obj.__name__, None) == obj:
            node["name"] = obj.__name__
        else:
            raise Unstorable(f"the method {obj.__name__} cannot be imported by its name")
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


@codec
class PartialCodec(Codec):
    tag = "partial"
    types = (functools.partial,)

    def encode(self, obj: functools.partial[Any], node: Tagged, encoder: Encoder) -> None:
        with encoder.scope(allows_gaps=False):
            node["attributes"] = encoder.encode_fields(
                {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
            )
        # What `update_wrapper` copied from the function need not be storable, and changes no result.
        if extra := {name: value for name, value in vars(obj).items() if not name.startswith("__")}:
            node["extra"] = encoder.encode_dict(extra)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        obj = decoder.remember(node, functools.partial(len))
        fields = decoder.decode_fields(node["attributes"])
        extra = dict(decoder.decode_pairs(node.get("extra", {})))
        obj.__setstate__((fields["func"], fields["args"], fields["keywords"], extra))
        return obj


@codec
class WeakReferenceCodec(Codec):
    """Only to what is stored anyway, such as a child's reference to its parent."""

    tag = "weakref"
    types = (weakref.ref,)
    has_identity = False

    def encode(self, obj: weakref.ref[Any], node: Tagged, encoder: Encoder) -> None:
        if id(obj()) not in encoder.seen:
            raise Unstorable("it is a weak reference to something that is not stored before it")
        node["to"] = encoder.encode_here(obj())

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return weakref.ref(decoder.decode(node["to"]))
