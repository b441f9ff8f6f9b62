"""HOCON trees, each as a `config.conf`."""

from __future__ import annotations

from typing import Any

from pyhocon import ConfigTree

from recordable import hocon
from recordable.checkpoint.records import Node, Tagged
from recordable.engine.codec import Apply, Codec, Folder, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.errors import CorruptError, UnsupportedError
from recordable.paths import TreePath, show


def encode_tree(tree: ConfigTree, node: Tagged, encoder: Encoder) -> None:
    try:
        node["config"] = encoder.attach("config.conf", hocon.dump_tree(tree))
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot store the config at {show(encoder.path)}: {error}") from None


def decode_tree(node: Tagged, decoder: Decoder) -> ConfigTree:
    data = bytes(decoder.attachment(node, node["config"]))
    try:
        return hocon.load_tree(data)
    except CorruptError as error:
        raise decoder.records.malformed(node["$in"].resolve(node["config"]), str(error)) from None


def restore_tree(live: Any, tree: ConfigTree, node: Node, path: TreePath, restorer: Restorer) -> Apply:
    """Fill `tree`, which is `live` or part of it."""
    if not (isinstance(node, dict) and "$" in node and "config" in node):
        return restorer.wrong_kind(live, node, path)
    restorer.pair(live, node)
    saved = decode_tree(node, restorer.stored)
    return restorer.in_place(live, lambda: hocon.fill_tree(tree, saved))


@codec
class TreeCodec(Codec):
    tag = "pyhocon.tree"
    types = (ConfigTree,)
    is_stateful = True

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def encode(self, obj: ConfigTree, node: Tagged, encoder: Encoder) -> None:
        encode_tree(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decode_tree(node, decoder)

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        return restore_tree(live, live, node, path, restorer)
