"""A frame's columns as one Parquet file, with a recipe for each that gives its values back exactly.

Where Parquet is seen to change a column, the recipe holds the values themselves. The file still gets the
nearest thing that it can hold, for other readers.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recordable.integrations.pyarrow.parquet import (
    distinct_names,
    from_parquet,
    is_kept_by_parquet,
    through_parquet,
    to_parquet,
)

Recipe: TypeAlias = dict[str, Any]

_REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError, AttributeError, NotImplementedError)


def write(
    index: Sequence[tuple[object, Any]], columns: Sequence[tuple[object, Any]]
) -> tuple[memoryview, list[Recipe]]:
    """Take (label, values) for each level of the index and each column, and give the recipes in that order."""
    labels = [f"__index_level_{at}__" if label is None else label for at, (label, _) in enumerate(index)]
    names = distinct_names([*(label for label, _ in columns), *labels])  # Columns get first choice.
    names = [*names[len(columns) :], *names[: len(columns)]]
    written, recipes = {}, []
    for name, (_, values) in zip(names, [*index, *columns], strict=True):
        column, recipe = _prepared(values)
        if column is not None:
            written[name] = column
        recipes.append({"values": values} if recipe is None else {"column": name} | recipe)
    levels = {name: label for name, (label, _) in zip(names, index, strict=False) if name in written}
    return to_parquet(pa.table(written, metadata=_pandas_metadata(levels))), recipes


def read(data: bytes | bytearray | memoryview, recipes: Sequence[Recipe]) -> list[Any]:
    table = from_parquet(data)
    return [
        each["values"] if "values" in each else _from_arrow(table[each["column"]], each) for each in recipes
    ]


def _pandas_metadata(levels: dict[str, object]) -> dict[str, str]:
    """Just enough for `pandas.read_parquet` to find the index."""
    untyped = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    columns = [
        {"field_name": name, "name": None if label is None else str(label)} | untyped
        for name, label in levels.items()
    ]
    return {"pandas": json.dumps({"index_columns": list(levels), "column_indexes": [], "columns": columns})}


def _prepared(values: Any) -> tuple[Any, Recipe | None]:
    """The column for the file if it can have one, and how to read that if it is exact."""
    with warnings.catch_warnings(action="ignore"):
        try:
            column, recipe = _to_arrow(values)
        except _REFUSALS:
            return None, None
        is_plain = isinstance(values.dtype, np.dtype | pd.StringDtype) and values.dtype != object
        if is_plain and is_kept_by_parquet(column.type):
            return column, recipe
        if (back := through_parquet(column)) is None:
            return None, None
        try:
            return column, recipe if _is_exact(values, _from_arrow(back, recipe)) else None
        except _REFUSALS:
            return column, None


def _to_arrow(values: Any) -> tuple[Any, Recipe]:
    recipe = {"dtype": values.dtype}
    if isinstance(values, pd.Categorical):
        codes = pa.array(values.codes, mask=values.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, _categories(values), ordered=values.ordered), recipe
    if isinstance(values, pd.arrays.NumpyExtensionArray) and not isinstance(values.dtype, pd.StringDtype):
        return _to_arrow(values.to_numpy())
    if values.dtype != object:
        return pa.array(values, from_pandas=False), recipe
    is_missing = pd.isna(values)
    if is_missing.any():
        recipe["missing"] = values[is_missing.argmax()]
    if len(values) and isinstance(values[is_missing.argmin()], np.ndarray):
        recipe["holds_arrays"] = True
    return pa.array(np.where(is_missing, None, values), from_pandas=False), recipe


def _categories(holder: Any) -> Any:
    """Those of a categorical or its dtype, as one Arrow array."""
    column, _ = _to_arrow(pd.Series(holder.categories).array)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _from_arrow(column: Any, recipe: Recipe) -> Any:
    dtype = recipe["dtype"]
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _categories(dtype)
        codes = pc.index_in(column.cast(categories.type), value_set=categories).fill_null(-1)
        return pd.Categorical.from_codes(codes.to_numpy(), dtype=dtype)
    if not isinstance(dtype, np.dtype):
        return dtype.__from_arrow__(column)
    if dtype.kind != "O":
        return column.to_numpy().astype(dtype)
    if recipe.get("holds_arrays"):
        cells = [None if cell is None else cell.copy() for cell in column.to_numpy()]
    else:
        cells = column.to_pylist()
    missing = recipe.get("missing")
    return np.fromiter((missing if cell is None else cell for cell in cells), object, len(cells))


def _is_exact(one: Any, other: Any) -> bool:
    """Equal in type as well as value, so that 1, 1.0 and True all differ."""
    if type(one) is not type(other):
        return False
    if isinstance(one, pd.api.extensions.ExtensionArray):
        return bool(one.dtype == other.dtype and one.equals(other))
    if isinstance(one, np.ndarray):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        if one.dtype.hasobject:
            return all(map(_is_exact, one.flat, other.flat))
        return bool(one.tobytes() == other.tobytes())
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_is_exact, one, other))
    if isinstance(one, dict):
        return _is_exact([*one, *one.values()], [*other, *other.values()])
    return bool(one == other if isinstance(one, str | bytes | int) else repr(one) == repr(other))
