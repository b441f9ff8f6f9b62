"""Objects written in C that can give their state, but that others point into, so that they are never replaced."""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.codec import Decoder, Matcher
from recordable.engine.plan import AsStored, Update, Value
from recordable.errors import RebuildError
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.names import package_of
from recordable.paths import TreePath


class SimulatorCodec(ObjectCodec):
    """Writes `object` nodes. `__setstate__` does nothing to a live one, so it is filled from a loaded twin."""

    takes_subclasses = False
    is_training_state = True

    def fits(self, live: Any, loaded: Any) -> bool:
        raise NotImplementedError

    def refill(self, live: Any, loaded: Any) -> None:
        raise NotImplementedError

    def fill(self, obj: Any, node: Tagged, decoder: Decoder) -> None:
        try:
            super().fill(obj, node, decoder)
        except ValueError as error:
            saved = decoder.context.packages.get(package_of(node["class"]))
            release = f"{saved.distribution} {saved.version}" if saved else "the release"
            raise RebuildError(
                f"This release cannot read the {node['class']} in {node.record}: {error}",
                file=node.record,
                remedy=f"Install {release}, which saved it, or leave the environment out with `exclude`.",
            ) from error

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not (has_tag(node, self.tag) and matcher.means(node["class"], type(live))):
            return matcher.wrong_kind(live, node, path)
        if not self.fits(live, *matcher.load(node)):
            return matcher.mismatch(live, path, "stored for a model of other sizes than the target's")
        matcher.pair(live, node, path)
        return matcher.add(Update(path, live, self.refill, (AsStored(node),)))
