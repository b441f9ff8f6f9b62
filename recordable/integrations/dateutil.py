"""dateutil's time zones. They are values, which a restore must not fill: dateutil hands out shared instances."""

from __future__ import annotations

from typing import Any

from dateutil import tz, zoneinfo

from recordable.codecs.python.scalars import Scalar
from recordable.engine.registry import add
from recordable.trust.allowlist import allow

__all__: list[str] = []

_STATELESS = {"tzutc": tz.tzutc, "tzlocal": tz.tzlocal}
"""`tzlocal` asks the system when summer time is, so it only works with the offsets of that same system."""
_BY_ATTRIBUTES = {cls.__name__: cls for cls in (tz.tzoffset, tz.tzfile, tz.tzrange, tz.tzstr)}


class ZoneCodec(Scalar):
    has_identity = True
    """A zone from a file has hundreds of transitions, and many times share it."""

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live == loaded)

    def live_part(self, live: Any, name: str) -> Any:
        """Release 1.0 stored a `tzfile` as an object, with the arguments of its constructor."""
        return live.__reduce__()[1] if name == "call" else super().live_part(live, name)


def _write(zone: Any) -> list[Any]:
    kind = type(zone).__name__
    return [kind] if kind in _STATELESS else [kind, dict(vars(zone))]


def _read(parts: list[Any]) -> Any:
    """The constructor of `tzfile` is never called, since it opens whatever file it is given."""
    if (kind := parts[0]) in _STATELESS:
        return _STATELESS[kind]()
    cls: Any = _BY_ATTRIBUTES[kind]
    vars(zone := cls.__new__(cls)).update(parts[1])
    return zone


add(
    ZoneCodec(
        "dateutil.zone", (*_STATELESS.values(), *_BY_ATTRIBUTES.values(), zoneinfo.tzfile), _write, _read
    )
)

allow(
    "dateutil",
    r"tz\.tz\._ttinfo|relativedelta\.relativedelta|_common\.weekday",
    r"tz\.tz\.tz(utc|local|offset|range|str)",  # Release 1.0 stored these as ordinary objects.
)
