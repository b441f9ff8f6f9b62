"""HOCON trees, each as a `config.conf`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyhocon import ConfigTree

from recordable import hocon
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.plan import Keep, Update, Value
from recordable.engine.registry import codec
from recordable.errors import CorruptError, UnsupportedError, damaged
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath, show


def encode_tree(tree: ConfigTree, node: Fields, encoder: Encoder) -> None:
    try:
        node["config"] = encoder.attach("config.conf", hocon.dump_tree(tree))
    except UnsupportedError as error:
        raise UnsupportedError(
            f"Cannot store the config at {show(encoder.path)}: {error}", path=show(encoder.path)
        ) from None


def decode_tree(node: Tagged) -> ConfigTree:
    data = bytes(node.record.read(node["config"]))
    try:
        return hocon.load_tree(data)
    except CorruptError as error:
        raise damaged(
            node.record.records.files.describe(node.record.resolve(node["config"])), f"is malformed ({error})"
        ) from None


def match_tree(live: Any, tree: ConfigTree, node: Node, path: TreePath, matcher: Matcher) -> Value:
    """Fill `tree`, which is `live` or part of it."""
    if not has_tag(node, "pyhocon.tree", "config.tree"):
        return matcher.wrong_kind(live, node, path)
    matcher.pair(live, node, path)
    matcher.add(Update(path, tree, hocon.fill_tree, (decode_tree(node),)))
    return Keep(live)


@codec
class TreeCodec(Codec):
    tag = "pyhocon.tree"
    types = (ConfigTree,)

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def encode(self, obj: ConfigTree, node: Fields, encoder: Encoder) -> None:
        encode_tree(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decode_tree(node)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        return match_tree(live, live, node, path, matcher)

    def settings(self, live: Any) -> Mapping[Any, Any]:
        return dict(dict.items(live))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return hocon.dump_tree(live) == hocon.dump_tree(loaded)
