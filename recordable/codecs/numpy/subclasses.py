"""Subclasses of `ndarray`: NumPy's own, and any other as a plain array and its attributes."""

from __future__ import annotations

from typing import Any

import numpy as np

from recordable.codecs.numpy.arrays import overwrite
from recordable.codecs.numpy.dtypes import describe
from recordable.codecs.numpy.metadata import compare_metadata
from recordable.codecs.python.entries import match_subclass_attributes
from recordable.codecs.python.registered import Converter
from recordable.codecs.python.state import attributes_of, encode_state, set_attributes
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.plan import Assemble, Build, Keep, Update, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.logs import warn
from recordable.paths import TreePath

_VIEWS = {"matrix": np.matrix, "recarray": np.recarray}
_UNDER_A_MASK = (np.ndarray, np.memmap, *_VIEWS.values())
"""Any other class of data could need trust, and its attributes could be unstorable."""


@codec
class ArraySubclassCodec(Converter):
    tag = "numpy.subclass"
    types = (np.ma.MaskedArray, np.matrix, np.recarray)

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if isinstance(obj, np.ma.MaskedArray) and obj.baseclass not in _UNDER_A_MASK:
            name = obj.baseclass.__name__
            warn(f"Saved a masked {name} as a plain masked array. Save its `data` and `mask` instead.")
        super().encode_structure(obj, node, encoder)

    def to_data(self, obj: Any) -> Any:
        data = {"kind": type(obj).__name__, "array": np.asarray(obj)}
        if isinstance(obj, np.ma.MaskedArray):
            fill = obj.fill_value
            if isinstance(fill, np.void) and fill.dtype.hasobject:  # Such a row is storable only in an array.
                fill = np.array(fill)
            data["masking"] = {"mask": obj.mask, "fill_value": fill, "hard_mask": obj.hardmask}
            if obj.baseclass in _VIEWS.values():
                data["base"] = obj.baseclass.__name__
        return data

    def from_data(self, data: Any, version: int) -> Any:
        if "masking" not in data:
            return data["array"].view(_VIEWS[data["kind"]])
        array = data["array"].view(_VIEWS[data["base"]]) if "base" in data else data["array"]
        return np.ma.MaskedArray(array, **data["masking"])

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not (has_tag(node, self.tag) and self.can_refill(live, node)):
            return matcher.replace(live, node, path)
        matcher.pair(live, node, path)
        compare_metadata(live, node["data"]["array"], path, matcher)
        loaded = Build(node.with_fields())
        matcher.add(overwrite(np.asarray(live), loaded, path))
        if isinstance(live, np.ma.MaskedArray):
            if (base := node["data"].get("base")) and base != live.baseclass.__name__:
                matcher.different(path)
            if isinstance(mask := live.mask, np.ndarray):  # Other arrays may share it.
                matcher.add(overwrite(mask, Assemble(np.ma.getmaskarray, (loaded,)), path))
            matcher.add(Update(path, live, _set_masking, (loaded,)))
        return Keep(live)

    def can_refill(self, live: Any, node: Tagged) -> bool:
        data = node["data"]
        is_alike = data["kind"] == type(live).__name__ and data["array"].get("dtype") == describe(live.dtype)
        return bool(is_alike and data["array"]["shape"] == list(live.shape) and live.flags.writeable)


def _set_masking(live: Any, loaded: Any) -> None:
    live.soften_mask()
    live.mask, live.fill_value = loaded.mask, loaded.fill_value
    if loaded.hardmask:
        live.harden_mask()


@codec
class DerivedArrayCodec(Codec):
    """No constructor runs: it is a view of the plain array, as NumPy itself makes them."""

    tag = "numpy.derived"
    types = (np.ndarray,)
    takes_subclasses = True

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if obj is np.ma.masked:
            raise Unstorable("it is NumPy's one masked constant, not an array")
        node["class"] = encoder.name(type(obj))
        with encoder.ingredients_of(obj):
            node["array"] = encoder.encode_here(self.live_part(obj, "array"))
        encode_state(_state_of(obj), node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], np.ndarray)
        array = decoder.remember(node, np.ndarray.view(decoder.decode(node["array"]), cls))
        if "attributes" in node or "state" in node:
            _set_state(array, decoder.decode(node.get("state", node.get("attributes"))))
        return array

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, "object"):  # Release 1.0 stored one so if its `__reduce__` called its class.
            return matcher.replace(live, node, path)
        plain = self.live_part(live, "array")
        array = node["array"] if has_tag(node, self.tag) else node
        value = matcher.match(plain, array, path, in_place=matcher.in_place)
        if not isinstance(value, Keep):
            matcher.supply(_state_of(live), deeply=True)
            return matcher.replace(live, node, path)
        matcher.pair(live, node, path)
        if not (has_tag(node, self.tag) and matcher.means(node["class"], type(live))):
            matcher.different(path)
        elif not _sets_its_state(type(live)):
            match_subclass_attributes(live, _state_of(live) or {}, node.get("attributes", {}), path, matcher)
        elif (saved := node.get("state", node.get("attributes"))) is not None:
            matcher.add(Update(path, live, _set_state, (matcher.match(_state_of(live), saved, path),)))
        return Keep(live)

    def live_part(self, live: Any, name: str) -> Any:
        return np.ndarray.view(live, np.ndarray) if name == "array" else _state_of(live)


def _defines_state(cls: Any) -> bool:
    """A class that extends `__reduce__` has methods that deal in NumPy's own state, elements and all."""
    return cls.__getstate__ is not object.__getstate__ and cls.__reduce__ is np.ndarray.__reduce__


def _state_of(array: Any) -> Any:
    if _defines_state(type(array)):
        return array.__getstate__()
    # A masked array notes that class for itself, and loading its name would take trust.
    if (attributes := attributes_of(array)).get("_baseclass") is np.ndarray:
        del attributes["_baseclass"]
    return attributes or None


def _sets_its_state(cls: Any) -> bool:
    return _defines_state(cls) and cls.__setstate__ is not np.ndarray.__setstate__


def _set_state(array: Any, state: Any) -> None:
    if _sets_its_state(type(array)):
        array.__setstate__(state)
    else:
        set_attributes(array, state)
