"""Build objects from records: first check all that it takes, then read the arrays, then build."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from recordable.checkpoint.parallel import on_a_new_stack
from recordable.engine.codec import ArrayCodec, Codec
from recordable.engine.context import LoadContext
from recordable.engine.live import descend
from recordable.engine.registry import reader_of
from recordable.engine.unpack import Wanted, unpack
from recordable.engine.upgrades import Upgrade, upgrades_for
from recordable.errors import RebuildError, is_unexpected, needs_pickle
from recordable.format.nodes import COMPOUND, PLAIN, are_plain, entries
from recordable.format.packing import MANY_ITEMS
from recordable.format.records import Link, Node, Tagged, follow
from recordable.format.scan import Requirements, scan
from recordable.paths import Selector, TreePath, show
from recordable.settings import Device
from recordable.trust.importer import Importer
from recordable.trust.versions import version_warning

_MISSING = object()
LEVELS_PER_STACK = 64
"""References can chain objects far more deeply than they nest, and what was saved has to load."""


class TreeDecoder:
    def __init__(self, context: LoadContext, *, device: Device | None = None, mapped: bool = False) -> None:
        self.context, self.device, self._mapped = context, device, mapped
        self.built: dict[int, Any] = {}
        """The identity table, by the id of each node."""
        self._codecs: dict[str, Codec] = {}
        self._upgrades: dict[int, Upgrade] = {}
        self._arrays: dict[Tagged, Any] = {}
        self._cache: dict[int, Any] = {}
        self._kept: list[Node] = []  # Nodes that no record holds must outlive the use of their ids.
        self._depth, self._deepest = 0, 16 * LEVELS_PER_STACK

    def load(self, nodes: Sequence[Node]) -> list[Any]:
        if are_plain(nodes):
            return list(nodes)
        self.prepare(nodes)
        return [self.decode(node) for node in nodes]

    def prepare(self, nodes: Sequence[Node]) -> Requirements:
        """Check all that decoding the nodes will take, and read their arrays."""
        self._kept += nodes
        self._check(needs := self._scan(nodes))
        self._read(needs.arrays)
        self._deepest += 4 * len(needs.nodes)
        return needs

    def check(self, nodes: Sequence[Node]) -> None:
        """Raise if decoding the nodes would lack trust, a package or a gap's value."""
        self._check(self._scan(nodes))

    def _scan(self, nodes: Sequence[Node]) -> Requirements:
        needs = scan(nodes, self.built)
        if needs.names:
            self.importer.scripts.update(record.script for record in needs.records if record.script)
            self._upgrades.update(upgrades_for(needs, self))
        if not self._upgrades:
            return needs
        return scan(nodes, self.built, {key: each.parts for key, each in self._upgrades.items()})

    def _read(self, nodes: Sequence[Tagged]) -> None:
        wanted = [
            Wanted(node, array, codec, codec.device(node, self))
            for node in nodes
            if (array := node.array) and isinstance(codec := self._codecs[node.tag], ArrayCodec)
        ]
        self._arrays.update(unpack(wanted, self.context.checkpoint, mapped=self._mapped))

    def _check(self, needs: Requirements) -> None:
        context = self.context
        self._codecs |= {tag: reader_of(node, context.packages) for tag, node in needs.tags.items()}
        if needs.names:
            self.importer.check(needs.names)
        for package in context.packages.keys() & needs.packages:
            if message := version_warning(package, context.packages[package]):
                context.warn_once(package, message)
        if needs.pickles and not context.options.allow_pickle:
            places = ", ".join(show(node["path"]) for node in needs.pickles)
            raise needs_pickle(
                f"{places} is stored as a pickle, which can run any code.",
                path=show(needs.pickles[0]["path"]),
            )
        unfilled = {}
        for gap in needs.gaps:
            value = _provided(tuple(gap["path"]), context)
            if value is _MISSING:
                unfilled[show(gap["path"])] = gap["reason"]
            else:
                self.remember(gap, value)
        if unfilled:
            listed = "".join(f"\n  {place}: {reason}" for place, reason in unfilled.items())
            template = ", ".join(f"{place!r}: ..." for place in unfilled)
            raise RebuildError(
                f"These values could not be stored:{listed}\n",
                path=next(iter(unfilled)),
                remedy=f"Pass provide={{{template}}}, or `restore` into live objects.",
            )

    # What codecs call.

    @property
    def importer(self) -> Importer:
        return self.context.importer

    def decode(self, node: Node) -> Any:
        if not isinstance(node, COMPOUND):
            return node
        if (built := self.built.get(id(node), _MISSING)) is not _MISSING:
            return built
        self._depth += 1
        try:
            if self._depth % LEVELS_PER_STACK:
                return self._build(node)
            if self._depth > self._deepest:
                raise RecursionError("the references form a loop")
            return on_a_new_stack(lambda: self._build(node))
        finally:
            self._depth -= 1

    def _build(self, node: Any) -> Any:
        if type(node) is Tagged:
            return self._run_codec(node)
        if type(node) is Link:
            return self.decode(follow(node))
        if isinstance(node, list):
            items = self.built[id(node)] = []
            items += self.decode_items(node)
            return items
        fields: dict[str, Any] = self.remember(node, {})
        fields.update(self.decode_fields(node))
        return fields

    def decode_items(self, items: Sequence[Node]) -> list[Any]:
        if len(items) >= MANY_ITEMS and are_plain(items):
            return list(items)
        return [node if type(node) in PLAIN else self.decode(node) for node in items]

    def decode_fields(self, fields: Mapping[str, Node]) -> dict[str, Any]:
        if are_plain(fields.values()):
            return dict(fields)
        return {name: node if type(node) in PLAIN else self.decode(node) for name, node in fields.items()}

    def decode_pairs(self, node: Node) -> list[tuple[Any, Any]]:
        """Return the entries of what `Encoder.encode_dict` made."""
        return [(self.decode(key), self.decode(value)) for key, value in entries(node)]

    def remember(self, node: Node, obj: Any) -> Any:
        """Make `obj` what the node stands for, unless something is already. Return whichever it is."""
        self._kept.append(node)
        return self.built.setdefault(id(node), obj)

    def cached(self, obj: object, compute: Callable[[], Any]) -> Any:
        """Something that many nodes need to know about one built object."""
        if id(obj) not in self._cache:
            self._cache[id(obj)] = compute()
        return self._cache[id(obj)]

    def array(self, node: Tagged) -> Any:
        """Return the node's elements, which were read before anything was built."""
        return self._arrays[node]

    def _run_codec(self, node: Tagged) -> Any:
        if (is_tied := "tie" in node.fields) and (tied := self._tied(node)) is not _MISSING:
            return self.remember(node, tied)
        try:
            upgrade = self._upgrades and self._upgrades.get(id(node))
            obj = upgrade.build() if upgrade else self._codecs[node.tag].decode(node, self)
        except Exception as error:
            if isinstance(error, RecursionError) or not is_unexpected(error):
                raise
            raise RebuildError(
                f"Cannot rebuild the {node.get('class', node.tag)} in {node.record}: {error!r}.",
                file=node.record,
                remedy="If its class has changed, migrate the state in `__setstate__`, or `restore` into "
                "a live object.",
            ) from error
        if is_tied:
            self.context.ties.setdefault(node["tie"], (obj, {str(node.record)}))
        # A tuple in a cycle is built twice, and the inner one is already in use.
        return self.built.setdefault(id(node), obj)

    def _tied(self, node: Tagged) -> Any:
        """A record that is loaded a second time gives new objects, as it would anywhere else."""
        obj, origins = self.context.ties.get(node["tie"], (_MISSING, set()))
        if str(node.record) in origins:
            return _MISSING
        origins.add(str(node.record))
        return obj


def _provided(gap: TreePath, context: LoadContext) -> Any:
    """What the caller provides for a gap, or for something that holds it."""
    for spec, value in context.options.provide.items():
        parts = tuple(map(str, Selector.parse(spec).parts))
        for start in (parts, (*map(str, context.at), *parts)):
            if gap[: len(start)] == start:
                return descend(value, Selector(gap[len(start) :], exact=False))
    return _MISSING
