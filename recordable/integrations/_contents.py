"""Types that are all content, such as frames and fitted estimators."""

from __future__ import annotations

from typing import Any

from recordable.checkpoint.records import Tagged
from recordable.codecs.python.registered import Converter
from recordable.engine.decoder import Decoder
from recordable.engine.restorer import Restorer
from recordable.errors import RebuildError, UntrustedError
from recordable.names import full_classname


class Contents(Converter):
    """`restore` refills a live one of the same class, or reports it if it is an attribute of a module."""

    def are_equal(self, live: Any, loaded: Any) -> bool:
        raise NotImplementedError

    def can_refill(self, live: Any, node: Tagged) -> bool:
        return bool(node["type"] == full_classname(type(live)))

    def is_same(self, live: Any, node: Tagged, restorer: Restorer) -> bool:
        try:
            (loaded,) = Decoder(restorer.source, device="cpu").load([node])
        except (RebuildError, UntrustedError):
            return False
        return type(live) is type(loaded) and self.are_equal(live, loaded)


class Replaced(Contents):
    """`restore` replaces one in its container. pandas and Arrow both compare with `equals`."""

    def can_refill(self, live: Any, node: Tagged) -> bool:
        return False

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return bool(live.equals(loaded))
