"""The single values that a config may hold and JSON lacks: a tag and a JSON form for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pyhocon.config_tree import ConfigUnquotedString, NoneValue

from recordable.errors import RebuildError

try:
    from dateutil.relativedelta import relativedelta, weekday
except ImportError:  # Optional for pyhocon too, which then parses durations as timedeltas.
    _RELATIVEDELTA: type | None = None
else:
    _RELATIVEDELTA = relativedelta


@dataclass(frozen=True)
class ScalarForm:
    cls: type | None
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    form: type = str  # The JSON type that `encode` returns.


def _encode_timedelta(value: timedelta) -> dict[str, int]:
    return {unit: n for unit in ("days", "seconds", "microseconds") if (n := getattr(value, unit))}


def _encode_relativedelta(value: Any) -> dict[str, Any]:
    offsets = ("years", "months", "days", "leapdays", "hours", "minutes", "seconds", "microseconds")
    absolutes = ("year", "month", "day", "hour", "minute", "second", "microsecond")
    fields = {unit: n for unit in offsets if (n := getattr(value, unit))}
    fields |= {unit: n for unit in absolutes if (n := getattr(value, unit)) is not None}
    if value.weekday is not None:
        fields["weekday"] = [value.weekday.weekday, value.weekday.n]
    return fields


def _decode_relativedelta(fields: dict[str, Any]) -> object:
    if _RELATIVEDELTA is None:
        raise RebuildError(
            "The config holds a relativedelta.", remedy="Run `pip install python-dateutil` to load it."
        )
    if "weekday" in fields:
        fields = fields | {"weekday": weekday(*fields["weekday"])}
    value = relativedelta(**fields)
    repr(value)  # The constructor takes fields of any type; formatting them is the check.
    return value


SCALARS = {
    "float": ScalarForm(float, repr, float),
    "complex": ScalarForm(complex, repr, complex),
    "decimal": ScalarForm(Decimal, str, Decimal),
    "bytes": ScalarForm(bytes, bytes.hex, bytes.fromhex),
    "path": ScalarForm(type(Path()), Path.as_posix, Path),
    "posix_path": ScalarForm(PurePosixPath, str, PurePosixPath),
    "windows_path": ScalarForm(PureWindowsPath, str, PureWindowsPath),
    "date": ScalarForm(date, date.isoformat, date.fromisoformat),
    "time": ScalarForm(time, time.isoformat, time.fromisoformat),
    "datetime": ScalarForm(datetime, datetime.isoformat, datetime.fromisoformat),
    "timedelta": ScalarForm(timedelta, _encode_timedelta, lambda fields: timedelta(**fields), dict),
    "relativedelta": ScalarForm(_RELATIVEDELTA, _encode_relativedelta, _decode_relativedelta, dict),
    "unquoted": ScalarForm(ConfigUnquotedString, str, ConfigUnquotedString),
    "none_value": ScalarForm(NoneValue, lambda _: None, lambda _: NoneValue(), type(None)),
}
