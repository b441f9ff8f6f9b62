"""Objects written in C that can give their state, but that others point into, so that they are never replaced."""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.codec import Matcher
from recordable.engine.plan import AsStored, Update, Value
from recordable.format.records import Node, has_tag
from recordable.paths import TreePath


class SimulatorCodec(ObjectCodec):
    """Writes `object` nodes. `__setstate__` does nothing to a live one, so it is filled from a loaded twin."""

    takes_subclasses = False
    is_training_state = True

    def fits(self, live: Any, loaded: Any) -> bool:
        raise NotImplementedError

    def refill(self, live: Any, loaded: Any) -> None:
        raise NotImplementedError

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not (has_tag(node, self.tag) and matcher.means(node["class"], type(live))):
            return matcher.wrong_kind(live, node, path)
        if not self.fits(live, *matcher.load(node)):
            return matcher.mismatch(live, path, "stored for a model of other sizes than the target's")
        matcher.pair(live, node, path)
        return matcher.add(Update(path, live, self.refill, (AsStored(node),)))
