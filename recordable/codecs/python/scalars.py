"""Immutable values that JSON lacks, each stored as a short readable `value`."""

from __future__ import annotations

import datetime as dt
import enum
import logging
import pathlib
import re
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Unstorable
from recordable.engine.registry import add
from recordable.format.records import Tagged
from recordable.names import inherits


class Scalar(Codec):
    has_identity = False

    def __init__(
        self, tag: str, types: tuple[type, ...], write: Callable[..., Any], read: Callable[..., Any]
    ):
        self.tag, self.types, self._write, self._read = tag, types, write, read

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        node["value"] = encoder.encode_here(self._write(obj))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return self._read(decoder.decode(node["value"]))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return repr(live) == repr(loaded)


def scalar(
    tag: str, kind: type | tuple[type, ...], write: Callable[..., Any], read: Callable[..., Any]
) -> None:
    add(Scalar(tag, kind if isinstance(kind, tuple) else (kind,), write, read))


_OUT_OF_RANGE = (OverflowError, OSError)
"""The local zone has no offset for `datetime.min`, or on Windows for times before 1970. These go by the clock."""


def _write_time(value: dt.datetime | dt.time) -> Any:
    text = value.replace(tzinfo=None).isoformat()
    if isinstance(value, dt.datetime) and inherits(type(value.tzinfo), "dateutil", "tzlocal"):
        with suppress(*_OUT_OF_RANGE):
            text = value.isoformat()  # With its offset, since it may be loaded in another local zone.
    return [text, value.tzinfo, value.fold] if value.tzinfo or value.fold else text


def _time_reader(kind: Any) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        text, zone, fold = (value, None, 0) if isinstance(value, str) else value
        stored = kind.fromisoformat(text)
        moment = stored.replace(tzinfo=zone, fold=fold)
        with suppress(*_OUT_OF_RANGE):
            if stored.tzinfo is not None and stored.utcoffset() != moment.utcoffset():
                return stored.astimezone(zone)
        return moment

    return read


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise Unstorable("it is a time zone that was read from a file, and has no name")
    return zone.key


scalar("int", int, hex, lambda text: int(text, 16))
scalar("float", float, repr, float)
scalar("complex", complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts))
scalar("str", str, lambda text: list(map(ord, text)), lambda points: "".join(map(chr, points)))
scalar("decimal", Decimal, str, Decimal)
scalar(
    "fraction", Fraction, lambda f: [f.numerator, f.denominator], lambda parts: Fraction(parts[0], parts[1])
)
scalar("range", range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts))
scalar("slice", slice, lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts))
scalar("ellipsis", type(...), lambda _: None, lambda _: ...)
scalar("pattern", re.Pattern, lambda p: [p.pattern, p.flags], lambda parts: re.compile(*parts))
scalar("path", type(pathlib.Path()), pathlib.Path.as_posix, pathlib.Path)
scalar("posix_path", pathlib.PurePosixPath, str, pathlib.PurePosixPath)
scalar("windows_path", pathlib.PureWindowsPath, str, pathlib.PureWindowsPath)
scalar("date", dt.date, dt.date.isoformat, dt.date.fromisoformat)
scalar("time", dt.time, _write_time, _time_reader(dt.time))
scalar("datetime", dt.datetime, _write_time, _time_reader(dt.datetime))
scalar("timedelta", dt.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda p: dt.timedelta(*p))
scalar("timezone", dt.timezone, lambda zone: list(zone.__getinitargs__()), lambda parts: dt.timezone(*parts))
scalar("zoneinfo", zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo)
scalar("logger", (logging.Logger, logging.RootLogger), lambda logger: logger.name, logging.getLogger)


class EnumCodec(Codec):
    tag = "enum"
    has_identity = False

    def encode(self, obj: enum.Enum, node: Fields, encoder: Encoder) -> None:
        node["class"] = encoder.name(type(obj))
        if obj.name in type(obj).__members__:
            node["name"] = obj.name
        else:  # A combination of flags.
            node["value"] = encoder.encode_here(obj.value)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = decoder.importer.resolve_class(node["class"], enum.Enum)
        return cls[node["name"]] if "name" in node else cls(decoder.decode(node["value"]))


add(EnumCodec(), when=lambda cls: issubclass(cls, enum.Enum))
