"""Types that are stored and restored as a whole, such as frames and fitted estimators."""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.registered import Converter
from recordable.format.records import Tagged
from recordable.names import full_classname


class Contents(Converter):
    """`restore` refills a live one of the same class."""

    def can_refill(self, live: Any, node: Tagged) -> bool:
        return bool(node["type"] == full_classname(type(live)))


class Replaced(Contents):
    """`restore` replaces one in its container. By default it is compared with pandas' `equals`."""

    def can_refill(self, live: Any, node: Tagged) -> bool:
        return False

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return type(live) is type(loaded) and bool(live.equals(loaded))
