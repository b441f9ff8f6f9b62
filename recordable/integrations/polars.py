"""A polars frame as a Parquet file, which polars writes and reads by itself."""

from __future__ import annotations

import io
from typing import Any

import polars as pl

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.python.registered import Attachment
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Matcher
from recordable.engine.plan import Value
from recordable.engine.registry import codec, codec_for
from recordable.format.nodes import has_tag
from recordable.format.records import Node
from recordable.integrations._contents import Contents
from recordable.paths import TreePath

__all__: list[str] = []

_KEPT_BY_PARQUET = (pl.Boolean, pl.String, pl.Int32, pl.Int64, pl.Float32, pl.Float64)


class _ChangedError(Exception):
    """Parquet would not give the frame back as it is."""


@codec
class FrameCodec(Contents):
    """A frame that Parquet cannot keep is stored like any other object, as all were in release 1.0."""

    tag = "polars.frame"
    types = (pl.DataFrame,)

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        try:
            super().encode_structure(obj, node, encoder)
        except _ChangedError:
            del node["type"]
            encoder.delegate(codec_for(object), obj, node)

    def to_data(self, obj: Any) -> Any:
        if pl.Object in obj.dtypes:
            raise _ChangedError
        try:
            obj.write_parquet(file := io.BytesIO())
            is_kept = _is_kept(obj, data := file.getvalue())
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise _ChangedError from error
        if not is_kept:
            raise _ChangedError
        return {"file": Attachment("data.parquet", data)}

    def from_data(self, data: Any, version: int) -> Any:
        return pl.read_parquet(bytes(data["file"].data))

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if has_tag(node, ObjectCodec.tag):
            return codec_for(object).match(live, node, path, matcher)
        return super().match(live, node, path, matcher)

    def live_part(self, live: Any, name: str) -> Any:
        return super().live_part(live, name) if name == "data" else codec_for(object).live_part(live, name)

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live.schema == loaded.schema and live.equals(loaded))


def _is_kept(frame: Any, data: bytes) -> bool:
    """Read back the doubtful columns, one at a time."""
    stored = pl.scan_parquet(data)
    if stored.collect_schema() != frame.schema or stored.select(pl.len()).collect().item() != frame.height:
        return False
    return all(
        column.equals(stored.select(pl.nth(position)).collect().to_series())
        for position, column in enumerate(frame.iter_columns())
        if column.dtype not in _KEPT_BY_PARQUET
    )
