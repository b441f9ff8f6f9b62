"""Ordinary objects of other libraries that are worth a folder of their own, such as configs and tokenizers."""

from __future__ import annotations

from typing import Any

from recordable.codecs.python.entries import match_entries
from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.builder import Fields
from recordable.engine.codec import Encoder, Folder, Matcher
from recordable.engine.plan import Update, Value
from recordable.format.nodes import has_tag
from recordable.format.records import Node
from recordable.paths import TreePath


class EntryCodec(ObjectCodec):
    """Writes the nodes of any other object, so that it adds nothing to the format."""

    def __init__(self, tag: str, *types: type) -> None:
        self.tag, self.types = tag, types

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        encoder.retag(node, ObjectCodec.tag)
        with encoder.scope(splits_records=False):
            super().encode(obj, node, encoder)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """These gain and lose attributes as they are used, so a difference in them is no mismatch."""
        if not has_tag(node, ObjectCodec.tag) or not matcher.means(node["class"], type(live)):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        attributes = match_entries(vars(live), node.get("attributes", {}), path, matcher, by_name=False)
        return matcher.add(Update(path, live, _replace_attributes, (attributes,)))


def _replace_attributes(live: Any, attributes: dict[str, Any]) -> None:
    vars(live).clear()
    vars(live).update(attributes)
    if set_state := getattr(type(live), "__setstate__", None):
        set_state(live, attributes)
