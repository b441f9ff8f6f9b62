"""Python's own types."""

import array
import collections
import datetime as dt
import functools
import logging
import pathlib
import random
import re
import typing
import weakref
import zoneinfo
from decimal import Decimal
from fractions import Fraction

from tests.format import parts


def build(shift):
    shared, settings = [shift], parts.Settings("small", 0.25 + shift)
    cycle = {"number": shift}
    cycle["itself"] = cycle
    tagged = parts.Tagged([1, shift])
    tagged.tag = "kept"
    east = dt.timezone(dt.timedelta(hours=2), "east")
    return {
        "plain": [None, True, -(2**63), 0.1, -0.0, 1.0, "naïve ✓", shift],
        "numbers": [
            2**63 + shift,
            -(2**70),
            float("nan"),
            float("-inf"),
            1 - 2j,
            Decimal("1.10"),
            Fraction(1, 3),
        ],
        "surrogate": "a\udc80",
        "ranges": [range(1, 9, 2), slice(1, None, -1), ...],
        "pattern": re.compile("a+b", re.IGNORECASE),
        "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/c"), pathlib.PureWindowsPath("C:/d")],
        "times": [
            dt.date(2024, 2, 29),
            dt.time(1, 2, 3, 4),
            dt.datetime(2024, 2, 29, 1, 2, tzinfo=east),
            dt.datetime(2023, 10, 29, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"), fold=1),
            dt.timedelta(-1, 2, 3),
            dt.UTC,
        ],
        "logger": logging.getLogger("golden"),
        "enums": [parts.Colour.RED, parts.Colour.RED | parts.Colour.BLUE],
        "bytes": [b"\0\xff", bytes(range(256)) * 2, bytearray([shift] * 300), array.array("h", [shift, -2])],
        "keys": {1: "a", (2, "b"): shift, None: "c", "$": "d"},
        "shared": (shared, shared),
        "cycle": cycle,
        "collections": [
            {1, 2 + shift},
            frozenset({"a"}),
            collections.deque([1, shift], 3),
            collections.OrderedDict(b=1, a=shift),
            collections.defaultdict(list, a=[shift]),
            parts.Point(1, shift),
            tagged,
        ],
        "settings": settings,
        "objects": [parts.Pair(1, shift), parts.Metres(1.5), parts.Refusal("bad", shift)],
        "globals": [parts.Settings, parts.double, int],
        "hints": [type(None), list[int], int | None, typing.Literal["a"]],
        "methods": [settings.describe, parts.Settings.default],
        "partial": functools.partial(parts.double, value=shift),
        "weak": weakref.ref(settings),
        "random": random.Random(7 + shift),
        "counter": parts.Counter(5 + shift),
        "registered": parts.Celsius(21 + shift),
    }


def facts(state):
    return state | {
        "hints": list(map(repr, state["hints"])),
        "logger": state["logger"].name,
        "objects": [*state["objects"][:2], repr(state["objects"][2])],
        "weak": state["weak"]() is state["settings"],
        "random": state["random"].getrandbits(64),
    }
