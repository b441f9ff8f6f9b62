"""pandas's scalars and dtypes, as plain data that does not depend on its version."""

from __future__ import annotations

import datetime as dt
import importlib
import zoneinfo
from typing import Any

import numpy as np
import pandas as pd

from recordable.engine.codec import Unstorable
from recordable.integrations._values import value
from recordable.names import package_of

_MASKED = (
    "boolean",
    "Float32",
    "Float64",
    *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
)


def _write_zone(zone: Any) -> Any:
    """Those of pytz, which pandas 2 uses, and of dateutil go by their offset or their name, if they have one."""
    library = package_of(type(zone).__module__)
    if library not in ("pytz", "dateutil") or type(zone).__name__ == "tzlocal":
        return zone
    if (offset := zone.utcoffset(None)) is not None:
        return dt.timezone(offset)
    name = zone.zone if library == "pytz" else repr(zone).rpartition("zoneinfo/")[2].removesuffix("')")
    try:
        zoneinfo.ZoneInfo(name)
    except (ValueError, LookupError):
        return zone
    return {"library": library, "name": name}


def _read_zone(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    zone = zoneinfo.ZoneInfo(data["name"])  # It refuses a name that is a path to some other file.
    if data["library"] == "dateutil":
        return f"dateutil/{zone.key}"
    try:
        return importlib.import_module("pytz").timezone(zone.key)
    except ImportError:
        return zone


def _read_timestamp(data: Any) -> Any:
    moment, zone = pd.Timestamp(data["utc"]), _read_zone(data["zone"])
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _write_offset(offset: Any) -> Any:
    keywords = {name: each for name, each in offset.kwds.items() if name != "calendar"}
    data = {"kind": type(offset).__name__, "n": offset.n, "normalize": offset.normalize, "keywords": keywords}
    if getattr(pd.offsets, data["kind"], None) is not type(offset) or _read_offset(data) != offset:
        raise Unstorable(f"{offset!r} is not one of pandas's own offsets")
    return data


def _read_offset(data: Any) -> Any:
    cls = getattr(pd.offsets, data["kind"])
    if not issubclass(cls, pd.offsets.BaseOffset):
        raise ValueError(f"{data['kind']} is not an offset")
    return cls(n=data["n"], normalize=data["normalize"], **data["keywords"])


def _write_dtype(dtype: Any) -> Any:
    match dtype:
        case pd.CategoricalDtype():
            return {"kind": "category", "categories": dtype.categories, "ordered": dtype.ordered}
        case pd.DatetimeTZDtype():
            return {"kind": "datetime", "unit": dtype.unit, "zone": _write_zone(dtype.tz)}
        case pd.PeriodDtype():
            return {"kind": "period", "freq": dtype.freq}
        case pd.IntervalDtype():
            return {"kind": "interval", "subtype": dtype.subtype, "closed": dtype.closed}
        case pd.SparseDtype():
            return {"kind": "sparse", "subtype": dtype.subtype, "fill_value": dtype.fill_value}
        case pd.StringDtype():
            return {"kind": "string" if dtype.na_value is pd.NA else "str", "storage": dtype.storage}
        case pd.ArrowDtype():
            return {"kind": "arrow", "type": dtype.pyarrow_dtype}
    return {"kind": dtype.name}


def _read_dtype(data: Any) -> Any:
    match data["kind"]:
        case "category":
            return pd.CategoricalDtype(data["categories"], data["ordered"])
        case "datetime":
            return pd.DatetimeTZDtype(data["unit"], _read_zone(data["zone"]))
        case "period":
            return pd.PeriodDtype(data["freq"])
        case "interval":
            return pd.IntervalDtype(data["subtype"], data["closed"])
        case "sparse":
            return pd.SparseDtype(data["subtype"], data["fill_value"])
        case "string":
            return pd.StringDtype(data["storage"])
        case "str":
            return pd.StringDtype(data["storage"], np.nan)
        case "arrow":
            return pd.ArrowDtype(data["type"])
        case name if name in _MASKED:
            return pd.api.types.pandas_dtype(name)
    raise ValueError(f"{data['kind']!r} is not a dtype")


value("pandas.na", type(pd.NA), write=lambda _: None, read=lambda _: pd.NA)
value("pandas.nat", type(pd.NaT), write=lambda _: None, read=lambda _: pd.NaT)
value(
    "pandas.timestamp",
    pd.Timestamp,
    write=lambda moment: {"utc": moment.to_datetime64(), "zone": _write_zone(moment.tz)},
    read=_read_timestamp,
)
value("pandas.timedelta", pd.Timedelta, write=lambda span: span.to_timedelta64(), read=pd.Timedelta)
value(
    "pandas.period",
    pd.Period,
    write=lambda period: {"ordinal": period.ordinal, "freq": period.freq},
    read=lambda data: pd.Period(ordinal=data["ordinal"], freq=data["freq"]),
)
value(
    "pandas.interval",
    pd.Interval,
    write=lambda interval: [interval.left, interval.right, interval.closed],
    read=lambda data: pd.Interval(*data),
)
value("pandas.offset", pd.offsets.BaseOffset, write=_write_offset, read=_read_offset)
value(
    "pandas.dtype",
    *(pd.CategoricalDtype, pd.DatetimeTZDtype, pd.PeriodDtype, pd.IntervalDtype, pd.SparseDtype),
    *(pd.StringDtype, pd.ArrowDtype, *(type(pd.api.types.pandas_dtype(name)) for name in _MASKED)),
    write=_write_dtype,
    read=_read_dtype,
)
