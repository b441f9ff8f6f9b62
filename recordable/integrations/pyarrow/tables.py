"""Arrow tables as Parquet. The few columns that Parquet would change are kept in Arrow's own format too."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from recordable.codecs.python.registered import Attachment
from recordable.engine.codec import Folder
from recordable.engine.registry import codec
from recordable.integrations._contents import Replaced
from recordable.integrations._values import value
from recordable.integrations.pyarrow.equality import are_same_tables
from recordable.integrations.pyarrow.parquet import (
    distinct_names,
    from_parquet,
    is_kept_by_parquet,
    through_parquet,
    to_parquet,
)


def _to_stream(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _from_stream(data: bytes) -> Any:
    table = pa.ipc.open_stream(data).read_all()
    table.validate(full=True)  # Compiled code follows the offsets without checking them.
    return table


def _cast(column: Any, kind: Any) -> Any:
    return column if column.type == kind else column.cast(kind)


def _is_recoverable(column: Any, read: Any) -> bool:
    try:
        return read is not None and bool(_cast(read, column.type).equals(column))
    except pa.ArrowException:
        return False


@codec
class TableCodec(Replaced):
    tag = "pyarrow.table"
    types = (pa.Table, pa.RecordBatch)

    def to_data(self, obj: Any) -> Any:
        table = pa.table(obj)
        written, columns = {}, []
        for name, column in zip(distinct_names(table.column_names), table.columns, strict=True):
            is_plain = is_kept_by_parquet(column.type)
            read = column if is_plain else through_parquet(column)
            if read is not None:
                written[name] = column
            columns.append(name if is_plain or _is_recoverable(column, read) else column)
        file = to_parquet(pa.table(written, metadata=table.schema.metadata))
        return {
            "file": Attachment("table.parquet", file),
            "schema": table.schema,
            "columns": columns,
            "rows": table.num_rows,
            "is_batch": isinstance(obj, pa.RecordBatch),
        }

    def from_data(self, data: Any, version: int) -> Any:
        file, schema = from_parquet(data["file"].data), data["schema"]
        columns = [
            _cast(file.column(column), field.type) if isinstance(column, str) else column
            for column, field in zip(data["columns"], schema, strict=True)
        ]
        make = pa.record_batch if data["is_batch"] else pa.table
        if not columns:
            return make({"": pa.nulls(data["rows"])}, metadata=schema.metadata).select([])
        return make(
            [each.combine_chunks() for each in columns] if data["is_batch"] else columns, schema=schema
        )

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return type(live) is type(loaded) and are_same_tables(pa.table(live), pa.table(loaded))


@codec
class ArrowArrayCodec(Replaced):
    tag = "pyarrow.array"
    types = (pa.Array, pa.ChunkedArray)
    takes_subclasses = True

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        return {"stream": _to_stream(pa.table({"": obj})), "is_chunked": isinstance(obj, pa.ChunkedArray)}

    def from_data(self, data: Any, version: int) -> Any:
        column = _from_stream(data["stream"]).column(0)
        return column if data["is_chunked"] else column.combine_chunks()

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return type(live) is type(loaded) and are_same_tables(pa.table({"": live}), pa.table({"": loaded}))


def _write_schema(schema: Any) -> bytes:
    return bytes(schema.serialize())


def _read_schema(data: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(data))


value("pyarrow.schema", pa.Schema, write=_write_schema, read=_read_schema)
value(
    "pyarrow.type",
    pa.DataType,
    write=lambda kind: _write_schema(pa.schema({"": kind})),
    read=lambda data: _read_schema(data).field(0).type,
)
