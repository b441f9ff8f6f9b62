"""Whether a copy of an estimator equals it. skops changes some values silently, such as boolean keys."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

_ATOMS = (type(None), bool, int, str, bytes, type, np.ufunc)
_MUTABLE = (BaseEstimator, dict, list, np.ndarray, np.random.RandomState)


def is_exact_copy(original: Any, copy: Any, visited: dict[int, tuple[object, object]]) -> bool:
    """Compare types, values and sharing at every depth. `visited` collects the pairs by the original's id."""
    if original is copy:
        return True
    if id(original) in visited and isinstance(original, _MUTABLE):
        return visited[id(original)][1] is copy
    if isinstance(original, np.dtype):  # Equal ones can be of two classes: C's long and long long.
        return isinstance(copy, np.dtype) and original == copy
    if type(original) is not type(copy):
        return False
    if isinstance(original, _ATOMS) or inspect.isroutine(original):
        return bool(original == copy)
    if isinstance(original, float | complex):
        return repr(original) == repr(copy)
    visited[id(original)] = original, copy
    ours, theirs = _parts(original), _parts(copy)
    return len(ours) == len(theirs) and all(
        is_exact_copy(one, other, visited) for one, other in zip(ours, theirs, strict=True)
    )


def _parts(obj: Any) -> list[Any]:
    if isinstance(obj, np.ma.MaskedArray):
        return [obj.data, np.ma.getmaskarray(obj)]
    if isinstance(obj, np.ndarray | np.generic):
        if obj.dtype.names:  # By field, as the padding between them holds anything.
            return [obj.dtype, *(obj[name] for name in obj.dtype.names)]  # type: ignore[index]
        # The order in memory decides how sums are rounded, and skops keeps it only for contiguous arrays.
        steps = [step for step, size in zip(obj.strides, obj.shape, strict=True) if size > 1 and obj.size]
        values = obj.flat if obj.dtype.hasobject else [obj.tobytes()]
        return [obj.dtype, obj.shape, steps == sorted(steps), *values]
    if sparse.issparse(obj):
        entries = obj.tocoo()
        return [[int(size) for size in obj.shape], entries.data, np.array(entries.coords, np.int64)]
    if isinstance(obj, np.random.RandomState):
        return [obj.get_state(legacy=False)]
    if isinstance(obj, dict):
        return [*obj, *obj.values(), getattr(obj, "default_factory", None)]
    if isinstance(obj, list | tuple):
        return list(obj)
    if isinstance(obj, set | frozenset):
        return sorted(obj, key=repr)
    return list(obj.__reduce_ex__(4))
