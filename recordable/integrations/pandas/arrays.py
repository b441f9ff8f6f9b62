"""pandas's extension arrays, as the NumPy arrays that they consist of."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas import arrays

from recordable.engine.codec import Folder
from recordable.engine.registry import codec
from recordable.integrations._contents import Replaced

_MASKED = (arrays.IntegerArray, arrays.FloatingArray, arrays.BooleanArray)


def values_of(holder: Any) -> Any:
    """The array in a series or an index: NumPy's if it has a NumPy dtype."""
    return holder.to_numpy() if isinstance(holder.dtype, np.dtype) else holder.array


@codec
class ExtensionArrayCodec(Replaced):
    tag = "pandas.array"
    types = (
        *_MASKED,
        *(pd.Categorical, arrays.IntervalArray, arrays.SparseArray, arrays.NumpyExtensionArray),
        *(arrays.DatetimeArray, arrays.TimedeltaArray, arrays.PeriodArray),
        *(arrays.StringArray, arrays.ArrowStringArray, arrays.ArrowExtensionArray),
    )

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def to_data(self, obj: Any) -> Any:
        dtype = obj.dtype
        match dtype:
            case pd.CategoricalDtype():
                return {"dtype": dtype, "values": obj.codes}
            case pd.DatetimeTZDtype():
                return {"dtype": dtype, "values": obj.tz_convert(None).to_numpy()}
            case pd.PeriodDtype():
                return {"dtype": dtype, "values": obj.view("int64")}
            case pd.IntervalDtype():
                return {"dtype": dtype, "values": [obj.left, obj.right]}
            case pd.SparseDtype():
                where = {"positions": obj.sp_index.indices, "length": len(obj), "kind": obj.kind}
                return {"dtype": dtype, "values": obj.sp_values} | where
            case pd.StringDtype():
                return {"dtype": dtype, "values": obj.to_numpy(object, na_value=None).tolist()}
            case pd.ArrowDtype():
                return {"dtype": dtype, "values": obj.__arrow_array__()}
        if isinstance(obj, _MASKED):
            values = obj.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
            return {"dtype": dtype, "values": values, "missing": obj.isna()}
        return {"dtype": None, "values": np.asarray(obj)}

    def from_data(self, data: Any, version: int) -> Any:
        dtype, values = data["dtype"], data["values"]
        match dtype:
            case None:
                return pd.array(values, dtype=values.dtype)
            case pd.CategoricalDtype():
                return pd.Categorical.from_codes(values, dtype=dtype)
            case pd.DatetimeTZDtype():
                return pd.array(values).tz_localize("UTC").tz_convert(dtype.tz)
            case pd.PeriodDtype():
                return arrays.PeriodArray(values, dtype=dtype)
            case pd.IntervalDtype():
                return arrays.IntervalArray.from_arrays(*values, closed=dtype.closed, dtype=dtype)
            case pd.SparseDtype():
                return _sparse(data)
            case pd.StringDtype():
                return pd.array(values, dtype=dtype)
            case pd.ArrowDtype():
                return arrays.ArrowExtensionArray(values)
        return dtype.construct_array_type()(values, data["missing"])


def _sparse(data: Any) -> Any:
    """pandas has no public class for the positions, but makes them for an array of flags."""
    flags = np.zeros(data["length"], bool)
    flags[data["positions"]] = True
    positions = arrays.SparseArray(flags, fill_value=False, kind=data["kind"]).sp_index
    return arrays.SparseArray(data["values"], sparse_index=positions, dtype=data["dtype"])
