"""The rows of a frame that may be larger than memory, as one pass of batches."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

_ON_DEMAND = {"use_threads": False, "batch_readahead": 0, "fragment_readahead": 0}
"""With threads, Arrow reads gigabytes ahead of a consumer that is slower than the disk."""


class Rows(NamedTuple):
    schema: Any
    batches: Iterable[Any]


@functools.singledispatch
def rows_of(frame: Any) -> Rows:
    """Start a pass, in order. A dataset's filter applies, and its partition keys are columns like the rest."""
    return Rows(frame.schema, _scan(frame))


def _scan(dataset: Any) -> Iterator[Any]:
    """File by file, since Arrow reads a scan without threads to its end even after an error or a Ctrl-C."""
    fragments, condition = _fragments(dataset)
    for fragment in fragments:
        options = _unbuffered(fragment) if _is_clear_parquet(fragment) else None
        yield from fragment.to_batches(
            dataset.schema, filter=condition, fragment_scan_options=options, **_ON_DEMAND
        )


def _fragments(dataset: Any) -> tuple[Iterable[Any], Any]:
    """Return a dataset's fragments and its filter. The public `get_fragments` refuses a filtered dataset."""
    condition = dataset._scan_options.get("filter")
    return dataset.get_fragments() if condition is None else dataset._get_fragments(condition), condition


def _is_clear_parquet(fragment: Any) -> bool:
    """An encrypted file needs its own scan options, since a copy of them lacks the keys."""
    if not isinstance(fragment, ds.ParquetFileFragment):
        return False
    options = fragment.format.default_fragment_scan_options
    with suppress(NotImplementedError):  # Arrow was built without encryption.
        return options.parquet_decryption_config is None and options.decryption_properties is None
    return True


def _unbuffered(fragment: Any) -> Any:
    """Otherwise older releases of Arrow keep all of a file in memory, and not just one row group."""
    options = copy.copy(fragment.format.default_fragment_scan_options)
    options.pre_buffer = False
    return options


def in_groups(rows: Rows, nbytes: int) -> Iterator[Any]:
    """The same rows as tables of about `nbytes`, however small or large the batches are."""
    held, size = [], 0
    for batch in rows.batches:
        if not batch.num_rows:
            continue
        step = max(1, batch.num_rows * nbytes // max(batch.nbytes, 1))
        for start in range(0, batch.num_rows, step):
            held.append(batch.slice(start, step))
            size += held[-1].nbytes
            if size >= nbytes:
                yield pa.Table.from_batches(held, rows.schema)
                held, size = [], 0
    if held:
        yield pa.Table.from_batches(held, rows.schema)
