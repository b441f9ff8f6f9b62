"""The labels of rows and columns."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pandas as pd

from recordable.engine.codec import Folder
from recordable.engine.registry import codec
from recordable.integrations._contents import Replaced
from recordable.integrations.pandas.arrays import values_of


def index_parts(index: Any) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {"name": index.name, "range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.MultiIndex):
        return {"names": list(index.names), "levels": list(index.levels), "codes": list(index.codes)}
    parts = {"name": index.name, "values": values_of(index)}
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        parts["freq"] = index.freq
    return parts


def index_from(parts: dict[str, Any]) -> Any:
    if "range" in parts:
        return pd.RangeIndex(*parts["range"], name=parts["name"])
    if "levels" in parts:
        return pd.MultiIndex(parts["levels"], parts["codes"], names=parts["names"])
    index = pd.Index(parts["values"], dtype=parts["values"].dtype, name=parts["name"], tupleize_cols=False)
    if "freq" in parts:
        # Local midnights are no longer a day apart where the local zone is another.
        with suppress(ValueError):
            return type(index)(index, freq=parts["freq"])
    return index


@codec
class IndexCodec(Replaced):
    tag = "pandas.index"
    types = (pd.Index,)
    takes_subclasses = True

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        return index_parts(obj)

    def from_data(self, data: Any, version: int) -> Any:
        return index_from(data)
