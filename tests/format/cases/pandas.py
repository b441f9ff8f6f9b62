"""pandas, with each dtype spelled out, since the defaults change between its versions."""

import numpy as np
import pandas as pd


def build(shift):
    index = pd.Index(["a", "b"], dtype=object, name="key")
    columns = {
        "float": np.array([0.5 + shift, np.nan], np.float32),
        "masked": pd.array([shift, None], "Int16"),
        "text": pd.array(["x", None], "string[python]"),
        "category": pd.Categorical([2, 1], [2, 1], ordered=True),
        "mixed": np.array([1, "one"], object),
    }
    frame = pd.DataFrame(columns, index)
    frame.columns, frame.attrs = frame.columns.astype(object), {"unit": "m"}
    return {
        "frame": frame,
        "series": pd.Series([1, shift], dtype="int8", name="count"),
        "index": pd.MultiIndex.from_arrays([[1, 2], [shift, 4]]),
        "array": pd.array([True, None], "boolean"),
        "scalars": [
            *(pd.NA, pd.NaT, pd.Interval(shift, 5, "left"), pd.Period("2024-02", "M")),
            pd.Timestamp("2024-02-29 01:02", tz="UTC").as_unit("ms"),
            pd.Timedelta(90 + shift, "s").as_unit("s"),
            *(pd.offsets.MonthEnd(2), pd.Float32Dtype()),
        ],
    }


def facts(state):
    frame = state["frame"]
    columns = [*(column for _, column in frame.items()), state["series"]]
    return {
        "columns": [[each.name, repr(each.dtype), repr(each.tolist()), repr(each.index)] for each in columns],
        "frame": [repr(frame.columns), frame.attrs],
        "others": [[type(each), repr(each)] for each in (state["index"], state["array"], *state["scalars"])],
    }
