"""The `metadata` of a dtype and of its fields, in which h5py, for one, notes enums and string encodings."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Matcher
from recordable.engine.live import are_equal, reachable
from recordable.format.records import Tagged
from recordable.logs import warn
from recordable.paths import TreePath

METADATA = "dtype_metadata"
"""The field of a node."""

_SIMPLE_TYPES = (dict, list, tuple, bytes, str, int, float, bool)


def metadata_in(dtype: np.dtype[Any]) -> list[Any]:
    """Return `[positions, metadata]` for each dtype that has any. The positions lead to it through the fields."""
    found: list[Any] = [[[], dict(dtype.metadata)]] if dtype.metadata else []
    for position, part in enumerate(_parts(dtype)):
        found += [[[position, *below], metadata] for below, metadata in metadata_in(part)]
    return found


def _parts(dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    return [dtype.base] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]


def store_metadata(dtype: np.dtype[Any], node: Fields, encoder: Encoder) -> None:
    """Only simple values, so that an array never fails to save, or needs trust to load, for its metadata."""
    if dtype.isbuiltin == 1 or not (found := metadata_in(dtype)):
        return
    if others := [each for each in reachable(found) if not _is_simple(each)]:
        kind = others[0] if isinstance(others[0], type) else type(others[0])
        warn(
            f"Saved a dtype without its metadata, which holds a {kind.__name__}. Put only plain values there."
        )
    else:  # A copy, since a restore leaves the metadata as it is, but has to fill what else holds its parts.
        node[METADATA] = encoder.encode_here(copy.deepcopy(found))


def _is_simple(value: object) -> bool:
    cls = value if isinstance(value, type) else type(value)
    return cls in _SIMPLE_TYPES or isinstance(value, np.generic | np.dtype) or cls in np.sctypeDict.values()


def compare_metadata(live: np.ndarray, node: Tagged, path: TreePath, matcher: Matcher) -> None:
    """An array that is filled in place keeps its dtype."""
    if METADATA in node and not are_equal(metadata_in(live.dtype), matcher.load(node[METADATA])[0]):
        matcher.different(path)
