"""Find out all that decoding some nodes will need, before any of it is imported or read."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from recordable.checkpoint.manifest import Package
from recordable.checkpoint.records import LINKS, Node, Records, Tagged, tag_of, too_new
from recordable.engine.codec import Codec, codec_named
from recordable.engine.unpacking import ArrayCodec
from recordable.errors import RebuildError
from recordable.names import package_of


@dataclass
class Needs:
    names: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    scripts: set[str] = field(default_factory=set)
    gaps: list[Tagged] = field(default_factory=list)
    pickles: list[Tagged] = field(default_factory=list)
    arrays: list[tuple[Tagged, ArrayCodec]] = field(default_factory=list)
    chunked: dict[ArrayCodec, list[Tagged]] = field(default_factory=dict)
    node_count: int = 0
    holds_state: bool = False
    """Whether a module, an optimizer or the like is among the nodes."""


def codec_of(node: Tagged, packages: Mapping[str, Package]) -> Codec:
    tag, record = str(tag_of(node)), node["$in"]
    try:
        codec = codec_named(tag)
    except ImportError as error:
        saved = packages.get(package_of(tag))
        needed = f"{saved.distribution} (it was saved with {saved.version})" if saved else package_of(tag)
        raise RebuildError(f"Cannot load {record.path}: {error}. Install that, and {needed}.") from error
    if codec is None or record.codecs.get(tag, 1) > codec.version:
        raise too_new(record, tag)
    return codec


def survey(
    nodes: Iterable[Node], records: Records, packages: Mapping[str, Package], known: Container[int] = ()
) -> Needs:
    """Walk everything that the nodes lead to, except those whose ids are `known`."""
    needs, visited = Needs(), set()
    codecs: dict[tuple[object, int], Codec] = {}
    stack = list(nodes)
    links: list[Tagged] = []
    while stack or links:
        if not stack:  # The records behind the links are fetched together, to save round trips.
            records.fetch(link["$in"].resolve(link["record"]) for link in links if "record" in link)
            stack, links = [records.follow(link) for link in links], []
        node = stack.pop()
        if type(node) not in (dict, list) or id(node) in visited or id(node) in known:
            continue
        visited.add(id(node))
        tag = tag_of(node)
        if tag is None:
            stack += reversed(node.values() if type(node) is dict else node)
        elif tag in LINKS:
            links.append(node)
        elif tag == "gap":
            needs.gaps.append(node)
        else:
            if (codec := codecs.get((tag, id(node["$in"])))) is None:
                codec = codecs[tag, id(node["$in"])] = codec_of(node, packages)
                needs.packages.add(package_of(codec.tag))
                needs.scripts.update(filter(None, [node["$in"].script]))
            stack += _note(node, codec, needs)
    needs.node_count = len(visited)
    return needs


def _note(node: Tagged, codec: Codec, needs: Needs) -> list[Node]:
    """Add what one node needs, and return the nodes inside it."""
    if "class" in node:
        needs.names.add(str(node["class"]))
    if isinstance(codec, ArrayCodec):
        if "at" in node:
            needs.arrays.append((node, codec))
        elif "chunks" in node:
            needs.chunked.setdefault(codec, []).append(node)
        return [node["attributes"]] if "attributes" in node else []
    if codec.tag == "pickle":
        needs.pickles.append(node)
    needs.holds_state |= codec.is_stateful or "state_dict" in node
    return [value for name, value in reversed(node.items()) if name not in codec.unread_fields]
