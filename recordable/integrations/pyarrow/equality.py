"""Whether Arrow data is the same. To Arrow's own `equals`, a NaN differs from itself."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recordable.integrations.pyarrow.rows import Rows


def are_same_rows(first: Rows, second: Rows) -> bool:
    if not first.schema.equals(second.schema):
        return False
    others = (batch for batch in second.batches if batch.num_rows)
    theirs = None
    for ours in first.batches:
        while ours.num_rows:
            if (theirs := theirs or next(others, None)) is None:
                return False
            count = min(ours.num_rows, theirs.num_rows)
            if not all(map(_are_same, ours[:count].columns, theirs[:count].columns)):
                return False
            ours, theirs = ours[count:], theirs[count:]
    return not theirs and next(others, None) is None


def are_same_tables(first: Any, second: Any) -> bool:
    return are_same_rows(Rows(first.schema, first.to_batches()), Rows(second.schema, second.to_batches()))


def _are_same(one: Any, other: Any) -> bool:
    """For two arrays of one type."""
    if one.equals(other):
        return True
    kind = one.type
    if isinstance(kind, pa.BaseExtensionType):
        return _are_same(one.storage, other.storage)
    if pa.types.is_dictionary(kind):  # Its codes mean something only if they are ordered.
        is_in_order = not kind.ordered or _are_same(one.dictionary, other.dictionary)
        return is_in_order and _are_same(one.dictionary_decode(), other.dictionary_decode())
    if not one.is_null().equals(other.is_null()):
        return False
    if pa.types.is_floating(kind):
        return bool(one.drop_null().to_numpy().tobytes() == other.drop_null().to_numpy().tobytes())
    if pa.types.is_struct(kind):
        return all(map(_are_same, one.flatten(), other.flatten()))
    if pa.types.is_map(kind):
        pairs = pa.list_(kind.field(0))
        return _are_same(one.view(pairs), other.view(pairs))
    if pa.types.is_nested(kind) and hasattr(kind, "value_field"):
        has_same_lengths = pc.list_value_length(one).equals(pc.list_value_length(other))
        return bool(has_same_lengths) and _are_same(one.flatten(), other.flatten())
    return False
