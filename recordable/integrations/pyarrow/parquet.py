"""Parquet files in memory, and what they keep of a column."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_KEPT_BY_PARQUET = (
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_string,
    pa.types.is_large_string,
)


def to_parquet(table: Any, compression: str = "snappy") -> memoryview:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression=compression)
    return memoryview(sink.getvalue())


def from_parquet(data: bytes | bytearray | memoryview) -> Any:
    return pq.ParquetFile(pa.BufferReader(pa.py_buffer(data))).read()


def is_kept_by_parquet(kind: Any) -> bool:
    return any(test(kind) for test in _KEPT_BY_PARQUET)


def through_parquet(column: Any) -> Any:
    """What a reader would get back, or None if Parquet has no place for it."""
    try:
        return from_parquet(to_parquet(pa.table({"column": column}), "none")).column(0)
    except (pa.ArrowException, OSError):
        return None


def distinct_names(labels: Iterable[object]) -> list[str]:
    """Readers of Parquet want each column to have a text name of its own."""
    names: dict[str, None] = {}
    for position, label in enumerate(labels):
        name = str(label).encode(errors="replace").decode()
        while name in names:
            name = f"{name}.{position}"
        names[name] = None
    return list(names)
