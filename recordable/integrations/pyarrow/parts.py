"""Rows as a series of Parquet files.

Arrow reads these by itself: with a file system written in Python, a process often hangs or aborts as it exits.
So two things stand in for our checksums once `load` has returned. Each page has Parquet's own checksum. And each
file is named after its content, so a later save can remove one that a dataset reads, but not put other rows in it.
"""

from __future__ import annotations

import itertools
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import LocalFileSystem

from recordable.engine.codec import Unstorable
from recordable.errors import damaged, storage_errors
from recordable.format.arrays import Readable
from recordable.format.manifest import BLOCK, checksum
from recordable.integrations.pyarrow.equality import are_same_rows
from recordable.integrations.pyarrow.parquet import is_kept_by_parquet
from recordable.integrations.pyarrow.rows import Rows, in_groups, rows_of

GROUP_BYTES = 16 << 20
"""What a row group takes in memory."""
GROUPS_PER_PART = 8

_FORMAT = ds.ParquetFileFormat(page_checksum_verification=True)


def write_parts(rows: Rows, folder: Path) -> int:
    """Return the number of rows. With none there is still one part, which tells other readers the columns."""
    if repeated := [name for name, count in Counter(rows.schema.names).items() if count > 1]:
        raise Unstorable(f"it has several columns named {repeated[0]!r}; rename them")
    _check_is_kept(empty := pa.Table.from_batches([], rows.schema))
    groups, count = in_groups(rows, GROUP_BYTES), 0
    for number, first in enumerate(itertools.chain([next(groups, empty)], groups)):
        draft = folder / "draft"
        with _writer(draft, rows.schema) as writer:
            for group in itertools.chain([first], itertools.islice(groups, GROUPS_PER_PART - 1)):
                _check_is_kept(group)
                writer.write_table(group)
                count += group.num_rows
        draft.rename(folder / _name(number, draft))
    return count


def copy_parts(paths: Sequence[Path], folder: Path) -> None:
    """A part's name has its checksum, which shows whether it has changed since it was loaded."""
    for number, path in enumerate(paths):
        if _name(number, shutil.copyfile(path, folder / path.name)) != path.name:
            raise damaged(path, "has changed since its dataset was loaded")


def open_parts(paths: Iterable[Path], schema: Any) -> Any:
    """Arrow casts what it reads to the schema, which brings back the types that Parquet lacks."""
    return ds.FileSystemDataset.from_paths(
        list(map(Path.as_posix, paths)), schema, _FORMAT, LocalFileSystem()
    )


def read_parts(files: Readable, paths: Iterable[str], schema: Any) -> Iterator[Any]:
    """The batches of stored parts, which pass through memory one by one and need no disk."""
    for path in paths:
        data = pa.allocate_buffer(files.size(path))
        with storage_errors(f"read {files.describe(path)}"):
            files.read({path: [(0, memoryview(data).cast("B"))]})
        yield from _rows_in(data, schema).batches


def _writer(where: Any, schema: Any) -> Any:
    """Floats and embeddings seldom repeat, and looking for repeats in them would take most of a save's time."""
    repeating = [f.name for f in schema if not (pa.types.is_floating(f.type) or pa.types.is_nested(f.type))]
    return pq.ParquetWriter(where, schema, use_dictionary=repeating, write_page_checksum=True)


def _rows_in(data: Any, schema: Any) -> Rows:
    return rows_of(ds.FileSystemDataset([_FORMAT.make_fragment(data)], schema, _FORMAT))


def _name(number: int, file: Path) -> str:
    with file.open("rb") as stream:
        return f"{number:06d}-{checksum(map(memoryview, iter(lambda: stream.read(BLOCK), b'')))}.parquet"


def _check_is_kept(table: Any) -> None:
    if table.num_rows and not table.num_columns:
        raise Unstorable("it has rows but no columns, which Parquet cannot hold")
    for position, field in enumerate(table.schema):
        column = table.select([position])
        if not field.nullable and column[0].null_count:
            raise Unstorable(f"its column {field.name!r} has nulls, although its schema forbids them")
        if not (is_kept_by_parquet(field.type) or _comes_back(column)):
            raise Unstorable(
                f"Parquet cannot keep its column {field.name!r}, of type {field.type}; cast that to another type"
            )


def _comes_back(table: Any) -> bool:
    """Whether Parquet keeps it exactly. That depends on the values too: a `date64` loses its time of day."""
    try:
        with _writer(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return are_same_rows(Rows(table.schema, table.to_batches()), _rows_in(sink.getvalue(), table.schema))
    except (pa.ArrowException, OSError):
        return False
