"""Look through the wrappers that a framework puts around optimizers, schedulers and loaders."""

from __future__ import annotations

from typing import Any

from recordable.engine.codec import Codec, Matcher
from recordable.engine.plan import Keep, Value
from recordable.format.records import Node, Tagged, follow
from recordable.paths import TreePath


class LookThrough(Codec):
    """Only the object inside is stored, so that wrapped and plain ones restore into each other."""

    types: tuple[type, ...] = ()
    takes_subclasses = False

    inner: str
    """The attribute that holds it."""

    def unwrap(self, obj: Any) -> Any:
        return vars(obj)[self.inner]

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        # Release 1.0 stored the wrapper too.
        if isinstance(node, Tagged) and node.class_name and matcher.means(node.class_name, type(live)):
            matcher.redirect(node, node := follow(node["attributes"][self.inner]))
        matcher.match(self.unwrap(live), node, path, in_place=True, always=True)
        return Keep(live)
