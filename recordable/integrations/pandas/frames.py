"""Frames and series: the values in a Parquet file, and in the record all that Parquet would lose."""

from __future__ import annotations

from typing import Any

import pandas as pd

from recordable.codecs.python.registered import Attachment
from recordable.engine.builder import Fields
from recordable.engine.codec import Decoder, Encoder
from recordable.engine.registry import add
from recordable.format.records import Tagged
from recordable.integrations._contents import Contents
from recordable.integrations._needs import needed_to_load, needed_to_save
from recordable.integrations.pandas.arrays import values_of
from recordable.integrations.pandas.indexes import index_from, index_parts


class FrameCodec(Contents):
    takes_subclasses = True

    def __init__(self, tag: str, base: Any) -> None:
        self.tag, self.types, self._base = tag, (base,), base

    def encode_structure(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        needed_to_save("pyarrow.parquet", "pandas", encoder)
        super().encode_structure(obj, node, encoder)

    def to_data(self, obj: Any) -> Any:
        from recordable.integrations.pandas import parquet

        index, is_series = index_parts(obj.index), self._base is pd.Series
        levels = [] if "range" in index else map(obj.index.get_level_values, range(obj.index.nlevels))
        columns = [("values" if obj.name is None else obj.name, obj)] if is_series else list(obj.items())
        file, recipes = parquet.write(
            [(level.name, values_of(level)) for level in levels],
            [(label, values_of(column)) for label, column in columns],
        )
        if "values" in index:
            index["values"] = recipes[0]
        data = {
            "file": Attachment("data.parquet", file),
            "index": index,
            **({"name": obj.name} if is_series else {"labels": obj.columns}),
            "columns": recipes[len(recipes) - len(columns) :],
            "attrs": obj.attrs,
            "allows_duplicate_labels": obj.flags.allows_duplicate_labels,
        }
        if type(obj) is not self._base:
            data["subclass"], data["attributes"] = type(obj), self._own_attributes(obj)
        return data

    def _own_attributes(self, obj: Any) -> dict[str, Any]:
        """`_metadata` is the documented way for a subclass to list them."""
        names = [name for name in obj._metadata if name not in self._base._metadata]
        return {name: getattr(obj, name) for name in names if hasattr(obj, name)}

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        data = decoder.decode(node["data"])
        needed_to_load("pyarrow.parquet", node, decoder)
        from recordable.integrations.pandas import parquet

        parts = dict(data["index"])
        recipes = [*data["columns"], *([parts["values"]] if "values" in parts else [])]
        arrays = parquet.read(data["file"].data, recipes)
        if "values" in parts:
            parts["values"] = arrays.pop()
        index = index_from(parts)
        columns = [pd.Series(values, dtype=values.dtype, copy=False) for values in arrays]
        if self._base is pd.Series:
            (obj,) = columns
            obj.name = data["name"]
        else:
            obj = pd.DataFrame(dict(enumerate(columns)), index=None if columns else index)
            obj.columns = data["labels"]
        obj.index, obj.attrs = index, data["attrs"]
        obj.flags.allows_duplicate_labels = data["allows_duplicate_labels"]
        if "subclass" not in data:
            return obj
        if not issubclass(data["subclass"], self._base):
            raise TypeError(f"{data['subclass']} is no longer a {self._base.__name__}")
        special = self._base.__new__(data["subclass"])
        self._fill(special, obj, data["attributes"])
        return special

    def refill(self, live: Any, loaded: Any) -> None:
        self._fill(live, loaded, self._own_attributes(loaded))

    def _fill(self, target: Any, source: Any, attributes: dict[str, Any]) -> None:
        self._base.__init__(target, source)
        target.attrs = source.attrs
        target.flags.allows_duplicate_labels = source.flags.allows_duplicate_labels
        for name, value in attributes.items():
            object.__setattr__(target, name, value)

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live.equals(loaded))


add(FrameCodec("pandas.frame", pd.DataFrame))
add(FrameCodec("pandas.series", pd.Series))
