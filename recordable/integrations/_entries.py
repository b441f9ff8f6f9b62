"""Ordinary objects of other libraries that are worth a folder of their own, such as configs and tokenizers."""

from __future__ import annotations

from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.python.entries import plan_entries
from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.codec import Apply, Folder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.paths import TreePath


class EntryCodec(ObjectCodec):
    """Writes the nodes of any other object, so that it adds nothing to the format."""

    def __init__(self, tag: str, *types: type) -> None:
        self.tag, self.types = tag, types

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        node["$"] = ObjectCodec.tag
        encoder.draft.codecs[ObjectCodec.tag] = ObjectCodec.version
        with encoder.scope(splits_records=False):
            super().encode(obj, node, encoder)

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        """These gain and lose attributes as they are used, so a difference in them is no mismatch."""
        if tag_of(node) != ObjectCodec.tag or not restorer.source.importer.means(node["class"], type(live)):
            return restorer.wrong_kind(live, node, path)
        restorer.pair(live, node)
        steps = plan_entries(vars(live), node.get("attributes", {}), path, restorer, by_name=False)

        def apply() -> Any:
            state = {name: step() for name, step in steps.items()}
            vars(live).clear()
            vars(live).update(state)
            if set_state := getattr(type(live), "__setstate__", None):
                set_state(live, state)
            return live

        return apply
