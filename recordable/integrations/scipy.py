"""SciPy's sparse matrices, as the arrays that they consist of, its frozen distributions, and its ufuncs."""

from __future__ import annotations

import importlib
from typing import Any

from scipy import sparse

from recordable.codecs.python.registered import Converter
from recordable.engine.codec import Folder, Unstorable
from recordable.engine.registry import add, codec
from recordable.integrations._contents import Contents
from recordable.names import is_within
from recordable.trust.allowlist import allow

__all__: list[str] = []

_COMPRESSED = ("data", "indices", "indptr")
_ARRAYS = dict.fromkeys(("csr", "csc", "bsr"), _COMPRESSED) | {
    "coo": ("data", "coords"),
    "dia": ("data", "offsets"),
}
_STORED_AS = {"lil": "csr", "dok": "coo"}
"""The formats that are made of Python objects."""
_CLASSES = {
    name: getattr(sparse, name)
    for layout in (*_ARRAYS, *_STORED_AS)
    for name in (f"{layout}_matrix", f"{layout}_array")
}


@codec
class SparseCodec(Contents):
    tag = "scipy.sparse"
    types = tuple(_CLASSES.values())

    def to_data(self, obj: Any) -> Any:
        stored = obj.asformat(_STORED_AS.get(obj.format, obj.format))
        arrays = {name: getattr(stored, name) for name in _ARRAYS[stored.format]}
        return {"kind": type(obj).__name__, "shape": [int(size) for size in obj.shape]} | arrays

    def from_data(self, data: Any, version: int) -> Any:
        layout, _, flavour = data["kind"].partition("_")
        stored = _STORED_AS.get(layout, layout)
        arrays = {name: data[name] for name in _ARRAYS[stored]}
        matrix = _CLASSES[f"{stored}_{flavour}"](tuple(arrays.values()), shape=tuple(data["shape"]))
        if _ARRAYS[stored] is _COMPRESSED:
            matrix.check_format(full_check=True)  # Compiled code follows the indices without checking them.
        if stored != layout:
            return matrix.asformat(layout)
        for name, array in arrays.items():  # The constructors narrow 64-bit indices.
            setattr(matrix, name, array)
        return matrix

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live.shape == loaded.shape and not (live != loaded).nnz)


class DistributionCodec(Converter):
    """Such as `loguniform(1e-3, 1)` in a search. Its own state holds source text that loading would run."""

    tag = "scipy.distribution"

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        stock = _distribution(obj.dist.name)
        if type(stock) is not type(obj.dist):
            raise Unstorable("it is not one of the distributions that scipy.stats has by name")
        is_global = obj.random_state is stock.random_state
        generator = None if is_global else obj.random_state
        return {"name": obj.dist.name, "args": obj.args, "keywords": obj.kwds, "generator": generator}

    def from_data(self, data: Any, version: int) -> Any:
        if (stock := _distribution(data["name"])) is None:
            raise ValueError(f"scipy.stats has no distribution {data['name']!r}")
        frozen = stock(*data["args"], **data["keywords"])
        frozen.random_state = data["generator"]
        return frozen


def _distribution(name: str) -> Any:
    stats = importlib.import_module("scipy.stats")  # Slow to import, and sparse matrices don't need it.
    found = getattr(stats, name, None)
    return found if isinstance(found, stats.rv_continuous | stats.rv_discrete) else None


def _is_frozen_distribution(cls: type) -> bool:
    names = ("rv_continuous_frozen", "rv_discrete_frozen")
    return cls.__name__ in names and is_within(cls.__module__, "scipy.stats")


add(DistributionCodec(), when=_is_frozen_distribution)

allow(
    "scipy",
    rf"sparse\._[a-z]{{3}}\.({'|'.join(_CLASSES)})",
    r"special\.(\w+|_logsumexp\.(softmax|log_softmax|logsumexp))",  # Only ufuncs are defined right there.
    r"interpolate\._bsplines\._?BSpline",
    r"_(lib|external)\.array_api_compat\.numpy\._aliases\.asarray",  # A BSpline holds it.
)
