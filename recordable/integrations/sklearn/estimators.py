"""An estimator is one skops file if that gives it back exactly. Otherwise it is stored by its attributes.

The same rule then applies to each estimator inside it. So the user's own classes and functions never lie in a
skops file, where neither aliases nor the rules for scripts could reach them.
"""

from __future__ import annotations

import io
import warnings
from typing import Any

from numpy.random import RandomState
from sklearn.base import BaseEstimator

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.registered import Attachment
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder, Matcher
from recordable.engine.plan import Value
from recordable.engine.registry import add
from recordable.errors import UntrustedError
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations._contents import Contents
from recordable.integrations._needs import needed_to_load, needed_to_save
from recordable.integrations.sklearn.equality import is_exact_copy
from recordable.names import full_classname, module_name, package_of
from recordable.paths import TreePath
from recordable.trust.allowlist import is_allowlisted

_BY_ATTRIBUTES = ObjectCodec()
_LARGEST_DICT = 10_000
_PACKAGES = ("sklearn", "scipy", "numpy", "builtins", "collections")
_BUILT_BY_SKOPS = ("builtins.NoneType", "functools.partial", "numpy.dtype")


class EstimatorCodec(Contents):
    tag = "sklearn.skops"

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        needed_to_save("skops.io", "sklearn", encoder)
        data = _exact_file(obj, encoder)
        if data is None:
            encoder.delegate(_BY_ATTRIBUTES, obj, node)
            return
        node["type"] = full_classname(type(obj))
        names = [node["type"], *_names_in(data)]
        node["imports"] = [
            {"$": "global", "class": encoder.name(None, name)}
            for name in dict.fromkeys(names)
            if is_allowlisted(name)
        ]
        node["data"] = encoder.encode_here(Attachment("estimator.skops", data))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        data = decoder.decode(node["data"])
        needed_to_load("skops.io", node, decoder)
        import skops.io

        names = _names_in(data.data)
        if refused := [name for name in names if not _is_stock(name)]:
            raise UntrustedError(
                f"The skops file of {node.record.path} names {', '.join(refused)}, which recordable never "
                "writes there.",
                file=node.record,
                remedy="If you trust the checkpoint's source, open that file with `skops.io.load`.",
            )
        for name in filter(is_allowlisted, names):
            decoder.importer.resolve(name)  # It has to be defined there, not merely imported there.
        return skops.io.load(io.BytesIO(data.data), trusted=names)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, _BY_ATTRIBUTES.tag):
            return _BY_ATTRIBUTES.match(live, node, path, matcher)
        return super().match(live, node, path, matcher)

    def live_part(self, live: Any, name: str) -> Any:
        return _BY_ATTRIBUTES.live_part(live, name)

    def can_refill(self, live: Any, node: Tagged) -> bool:
        return isinstance(live, BaseEstimator) and super().can_refill(live, node)

    def refill(self, live: Any, loaded: Any) -> None:
        _refilled(live, loaded, {})

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return is_exact_copy(live, loaded, {})


def _refilled(live: Any, loaded: Any, taken: dict[int, Any]) -> Any:
    """`loaded`, made of the live estimators in the same places: the caller may hold a pipeline's steps."""
    if id(loaded) in taken:
        return taken[id(loaded)]
    if type(live) is not type(loaded):
        return loaded
    if type(loaded) in (list, tuple) and len(live) == len(loaded):
        return type(loaded)(_refilled(ours, theirs, taken) for ours, theirs in zip(live, loaded, strict=True))
    if not isinstance(loaded, BaseEstimator) or any(each is live for each in taken.values()):
        return loaded
    taken[id(loaded)] = live
    # Only parameters are the caller's objects. What fitting made may be shared with a copy of the estimator.
    given = loaded.get_params(deep=False).keys() & vars(live).keys() & vars(loaded).keys()
    state = vars(loaded) | {name: _refilled(vars(live)[name], vars(loaded)[name], taken) for name in given}
    vars(live).clear()
    vars(live).update(state)
    return live


def _exact_file(obj: Any, encoder: Encoder) -> bytes | None:
    """None unless the file holds only stock parts, and loading it is seen to work."""
    import skops.io

    parts: dict[int, tuple[object, object]] = {}
    try:
        if _has_large_dict(obj):
            return None
        with warnings.catch_warnings(action="ignore"):
            data: bytes = skops.io.dumps(obj)
            names = _names_in(data)
            if not (all(map(_is_stock, names)) and is_exact_copy(obj, skops.io.loads(data, names), parts)):
                return None
    except Exception:  # Storing it by its attributes either works or says exactly what is in the way.
        return None
    shareable = (part for part, _ in parts.values() if isinstance(part, BaseEstimator | RandomState))
    is_shared = any(part is not obj and encoder.node_of(part) is not None for part in shareable)
    return None if is_shared else data


def _has_large_dict(obj: Any) -> bool:
    """Such as a vocabulary, for each word of which skops writes some 400 bytes."""
    inner = obj.get_params().values() if isinstance(obj, BaseEstimator) else ()
    estimators = (each for each in (obj, *inner) if isinstance(each, BaseEstimator))
    values = (value for each in estimators for value in vars(each).values())
    return any(isinstance(value, dict) and len(value) > _LARGEST_DICT for value in values)


def _names_in(data: bytes | bytearray) -> list[str]:
    """The names in a skops file, other than the estimators, containers and arrays that skops itself trusts."""
    import skops.io

    return list(skops.io.get_untrusted_types(data=data))


def _is_stock(name: str) -> bool:
    """Narrower than trust elsewhere, because a skops file can call whatever it names."""
    return name in _BUILT_BY_SKOPS or (package_of(name) in _PACKAGES and is_allowlisted(name))


def _takes(cls: type) -> bool:
    """Stock estimators, and the compiled parts of them that have no attributes to store."""
    is_compiled = hasattr(cls, "__pyx_vtable__")
    is_sklearns = package_of(module_name(cls)) in ("sklearn", "_loss")
    return is_sklearns and (is_compiled or issubclass(cls, BaseEstimator))


add(EstimatorCodec(), when=_takes)
