"""A BigQuery DataFrames frame, as the rows of one run of its query. It loads as an Arrow dataset."""

from __future__ import annotations

import itertools
import json
from typing import Any

import geopandas
import pandas as pd
import pyarrow as pa
from bigframes.dataframe import DataFrame
from bigframes.exceptions import NullIndexError

from recordable.engine.codec import Unstorable
from recordable.engine.registry import route
from recordable.integrations.pyarrow.datasets import DATASETS
from recordable.integrations.pyarrow.rows import Rows, rows_of

__all__: list[str] = []


def _rows(frame: Any) -> Rows:
    """The index becomes columns. By pandas's metadata in the schema, `to_pandas` makes it the index again."""
    levels = _index_names(frame)
    _check_labels(frame.columns, levels)
    pages = frame.to_pandas_batches(allow_large_results=True)  # Otherwise BigQuery stops at 10 GB.
    tables = (pa.Table.from_pandas(_with_wkb(page), preserve_index=bool(levels)) for page in pages)
    first = next(tables)  # An empty frame has a page too.
    batches = (batch for table in itertools.chain([first], tables) for batch in table.to_batches())
    return Rows(_readable_by_pandas(first.schema), batches)


def _index_names(frame: Any) -> list[Any]:
    try:
        return list(frame.index.names)
    except NullIndexError:  # Each of its pages counts the rows from 0.
        return []


def _check_labels(columns: Any, levels: list[Any]) -> None:
    if not columns.is_unique:
        raise Unstorable(f"it has several columns named {columns[columns.duplicated()][0]!r}; rename them")
    is_mixed = any("mixed" in columns.get_level_values(at).inferred_type for at in range(columns.nlevels))
    if is_mixed or not all(isinstance(name, str | None) for name in levels):
        raise Unstorable("Arrow would turn some names of its columns or its index into text; rename them")


def _with_wkb(page: Any) -> Any:
    """Arrow has no type for BigQuery's `GEOGRAPHY`."""
    for label, column in page.items():
        if isinstance(column.dtype, geopandas.array.GeometryDtype):
            page[label] = pd.array(geopandas.array.to_wkb(column.array), pd.ArrowDtype(pa.binary()))
    return page


def _readable_by_pandas(schema: Any) -> Any:
    """Arrow notes the dtype of a list or a struct in words that make its own `to_pandas` fail."""
    notes = schema.pandas_metadata
    for column, field in zip(notes["columns"], schema, strict=True):
        if pa.types.is_nested(field.type):
            column["numpy_type"] = "object"
    return schema.with_metadata({"pandas": json.dumps(notes)})


rows_of.register(DataFrame, _rows)
route(DATASETS, when=lambda cls: issubclass(cls, DataFrame))
