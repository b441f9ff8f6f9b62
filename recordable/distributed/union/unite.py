"""Walk the ranks' trees together. The first rank's node stays in each place, and gains what only others have."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from recordable.distributed.union.graph import (
    Graph,
    is_compound,
    is_dict,
    kind_of,
    pairs_of,
    set_pairs,
    tag_of,
)
from recordable.distributed.union.groups import Aligner
from recordable.distributed.union.holders import Holders
from recordable.distributed.union.likeness import (
    are_alike,
    are_of_one_class,
    clash,
    facts_of,
    has_state_dict,
    holds_state,
    key_of,
    names_in,
    without_placeholders,
)
from recordable.distributed.union.order import interleave
from recordable.engine.builder import places_in
from recordable.format.tags import Kind, Role, declaration
from recordable.paths import TreePath, show

_MEMBERS = ("parameters", "buffers", "modules")
_OPEN_FIELDS = ("items", "state_dict", "versions", "params")
"""Besides those with named parts. In any other field the ranks' values are only compared."""
_CLOSED_CONTAINERS = ("set", "frozenset", "deque")


class _Turn(enum.IntEnum):
    """Each needs to know which nodes the earlier ones have made one."""

    STORED = enum.auto()
    ATTRIBUTES = enum.auto()
    OPTIMIZERS = enum.auto()
    KEYS = enum.auto()
    """Dicts that are keyed by objects, and schedulers."""
    MENTIONS = enum.auto()


class _Site(NamedTuple):
    path: TreePath = ()
    owner: TreePath | None = None
    """The object whose `state_dict` it is in. There the plain values have to agree too."""
    is_sealed: bool = False
    """Whether it is inside a value that a part of another rank's would spoil."""
    is_mention: bool = False
    """Whether its nodes are stored in other places, where each stays what it is."""
    is_split: bool = False
    """Whether it is inside an object of which the ranks hold different parts, such as a pipeline's stages."""

    def at(self, key: Hashable) -> _Site:
        return self._replace(path=(*self.path, key))


class Uniter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._aligner = graph, Aligner(graph)
        self.holders = Holders(graph)
        self.differing: dict[str, int] = {}
        """The objects of which one rank's state is stored although others have another, with that rank."""
        self._done: set[tuple[int, int, bool, bool]] = set()
        self._queues = {turn: deque[tuple[Callable[..., None], tuple[Any, ...]]]() for turn in _Turn}

    def unite(self, roots: Sequence[Any]) -> Any:
        """Return the root of the union."""
        root = self._choose(roots, _Site())
        while queue := next(filter(None, self._queues.values()), None):
            function, arguments = queue.popleft()
            function(*arguments)
        return root

    def _later(self, turn: _Turn, function: Callable[..., None], *arguments: Any) -> None:
        self._queues[turn].append((function, arguments))

    def _choose(self, nodes: Sequence[Any], site: _Site, *, is_named: bool = False) -> Any:
        """Return the node that stays, and queue the others. A module's name for a node counts as storing it."""
        first, *others = (nodes[index] for index in without_placeholders(self._graph, nodes))
        if not is_compound(first):
            if any(each != first for each in others):
                self._note_loss(others, site)
            return first
        is_stored = [tag_of(each) != "ref" or is_named or self._is_per_rank(each) for each in others]
        if stored := [each for each, holds in zip(others, is_stored, strict=True) if holds]:
            self._later(_Turn.STORED, self._visit, first, stored, site)
        if mentioned := [each for each, holds in zip(others, is_stored, strict=True) if not holds]:
            self._later(_Turn.MENTIONS, self._visit, first, mentioned, site._replace(is_mention=True))
        return first

    def _is_per_rank(self, node: Any) -> bool:
        return id(self._graph.follow(node)) in self._graph.per_rank

    def _note_loss(self, lost: Sequence[Any], site: _Site, rank: int = 0) -> None:
        """Plain values are the first rank's in silence, unless they are state. Arrays are judged elsewhere."""
        if site.owner is not None:
            self.differing.setdefault(show(site.owner), rank)
        elif any(has_state_dict(each) or self._is_per_rank(each) for each in map(self._graph.follow, lost)):
            self.differing.setdefault(show(site.path), rank)

    def _visit(self, first: Any, others: Sequence[Any], site: _Site) -> None:
        graph, base = self._graph, self._graph.find(first)
        nodes = [base]
        for node in map(graph.follow, others):
            if (
                node is base
                or (key := (id(base), id(node), site.owner is None, site.is_sealed)) in self._done
            ):
                continue
            if is_compound(node) and are_alike(base, node):
                self._done.add(key)
                nodes.append(node)
            else:
                self._note_loss([node], site, graph.piece_of(base).ranks[0])
        if len(nodes) == 1:
            return
        if tag_of(base) == "torch.optimizer":
            self._later(_Turn.OPTIMIZERS, self._unite_optimizers, nodes, site)
        elif tag_of(base) == "torch.scheduler":
            self._later(_Turn.KEYS, self._unite_schedulers, nodes, site)
        elif is_dict(base) and any(is_compound(key) for node in nodes for key, _ in pairs_of(node)):
            self._later(_Turn.KEYS, self._unite, nodes, site)
        else:
            self._unite(nodes, site)

    def _unite_optimizers(self, nodes: list[Any], site: _Site) -> None:
        if nodes := self._unmerged(nodes):
            unnamed, are_other = self._aligner.optimizers(nodes)
            for parameters in unnamed:
                self._choose(parameters, site, is_named=True)
            self._unite(nodes, site._replace(is_split=are_other))

    def _unite_schedulers(self, nodes: list[Any], site: _Site) -> None:
        if nodes := self._unmerged(nodes):
            self._aligner.schedulers(nodes)
            self._unite(nodes, site)

    def _unmerged(self, nodes: list[Any]) -> list[Any]:
        base, *others = nodes
        others = [each for each in others if self._graph.find(each) is not base]
        return others and [base, *others]

    def _unite(self, nodes: list[Any], site: _Site) -> None:
        base, is_per_rank = nodes[0], self._is_per_rank(nodes[0])
        if isinstance(base, list):
            self._unite_lists(nodes, site)
        elif is_dict(base):
            if "param_groups" in base and not site.is_sealed and self._unmerged(nodes) == nodes:
                self._aligner.state_dicts(nodes)
            self._unite_dicts(nodes, site)
        elif not is_per_rank and tag_of(base) != "torch.device":
            self._unite_tagged(nodes, site)
        for node in nodes[1:]:
            self._graph.merge(node, base, gives_way=is_per_rank or not site.is_mention)

    def _unite_lists(self, nodes: list[list[Any]], site: _Site, *, may_grow: bool = True) -> None:
        """A list of plain data is one value. Any other is united by position."""
        graph, base = self._graph, nodes[0]
        is_aligned = id(base) in graph.aligned
        if not is_aligned and (site.is_sealed or not any(holds_state(graph, each) for each in nodes)):
            if not any(map(is_compound, base)) and all(each == base for each in nodes):
                return
            site, may_grow = site._replace(is_sealed=True), False
        if not may_grow and any(len(each) != len(base) for each in nodes):
            self._note_loss([], site, graph.piece_of(base).ranks[0])
        for index in range(max(map(len, nodes)) if may_grow else len(base)):
            holders = [each for each in nodes if index < len(each)]
            items = [each[index] for each in holders]
            if may_grow and not is_aligned:
                self.holders.note_key(nodes, index, [holders[i] for i in without_placeholders(graph, items)])
            item = self._choose(items, site.at(index))
            if not site.is_sealed:
                base[index : index + 1] = [item]

    def _unite_dicts(
        self, nodes: list[Any], site: _Site, *, is_named: bool = False, are_own: bool = False
    ) -> None:
        """With `are_own`, the entries are attributes that each rank may keep its own of."""
        graph, base = self._graph, nodes[0]
        tables = [{key_of(graph, key): (key, value) for key, value in pairs_of(node)} for node in nodes]
        holders: dict[Hashable, list[int]] = {}
        for index, table in enumerate(tables):
            for name in table:
                holders.setdefault(name, []).append(index)
        if site.is_sealed and any(len(each) < len(nodes) for each in holders.values()):
            self._note_loss([], site, graph.piece_of(base).ranks[0])
        pairs = []
        for name in tables[0] if site.is_sealed else interleave(tables):
            keys, values = zip(*(tables[index][name] for index in holders[name]), strict=True)
            real = without_placeholders(graph, values)
            held_by, place = (
                [nodes[holders[name][index]] for index in real],
                site.at(keys[0] if keys[0] is name else "*"),
            )
            if not site.is_sealed:
                self.holders.note_key(nodes, name, held_by)
            if is_compound(keys[0]):
                self._choose(keys, site._replace(is_sealed=True))
            if are_own and len(real) > 1:
                own = [
                    (graph.ranks_of(holder), values[index])
                    for holder, index in zip(held_by, real, strict=True)
                ]
                self._later(_Turn.ATTRIBUTES, self._unite_attribute, base, own, place)
                pairs.append((keys[0], values[real[0]]))
            else:
                pairs.append((keys[0], self._choose(values, place, is_named=is_named)))
        if not site.is_sealed:
            set_pairs(base, pairs, is_tagged=any("$" in each for each in nodes))

    def _unite_attribute(self, holder: Any, own: list[tuple[frozenset[int], Any]], site: _Site) -> None:
        values = [value for _, value in own]
        if clash(self._graph, values):
            self.holders.note_attribute(holder, site.path, own)
        else:
            self._choose(values, site)

    def _unite_tagged(self, nodes: list[Any], site: _Site) -> None:
        graph, base = self._graph, nodes[0]
        is_module, is_stateful = kind_of(base) is Kind.MODULE, has_state_dict(base)
        if is_module or is_stateful:
            site = self._inside_stateful(nodes, site)
        elif not graph.array(base) and any(facts_of(each) != facts_of(base) for each in nodes):
            self._note_loss([], site, graph.piece_of(base).ranks[0])
        is_open = is_module or is_stateful or tag_of(base) == "object" or kind_of(base) is Kind.CONTAINER
        if not is_open or base.get("base") in _CLOSED_CONTAINERS:
            site = site._replace(is_sealed=True)
        content = declaration(base["$"]).content
        for name, role in (dict.fromkeys(places_in(base), Role.PART) | content).items():
            if role is Role.NAMED and not site.is_sealed:
                self._unite_named(nodes, name, site)
            elif parts := [
                each[name] for each in nodes if name in each and (name in base or name == "versions")
            ]:
                inner = site._replace(is_sealed=site.is_sealed or name not in _OPEN_FIELDS)
                if name == "state_dict":
                    inner = inner._replace(owner=site.path, is_split=False)
                base[name] = self._unite_field(parts, inner, is_named=is_module and name == "state_dict")

    def _inside_stateful(self, nodes: list[Any], site: _Site) -> _Site:
        graph, is_split = self._graph, site.is_split
        if not are_of_one_class(nodes):
            self.holders.note_classes(nodes[0], site.path)
            is_split = True
        if not is_split and tag_of(nodes[0]) != "torch.optimizer":
            names = [names_in(graph, each.get("state_dict")) for each in nodes]
            is_split = any(each != names[0] for each in names)
        return site._replace(owner=None, is_sealed=False, is_split=is_split)

    def _unite_field(self, parts: list[Any], site: _Site, *, is_named: bool) -> Any:
        """A list that a codec has made for a field cannot be mentioned, so nothing could note its holders."""
        if all(isinstance(each, list) for each in parts) and site.owner != site.path:
            if len(parts) > 1:
                self._unite_lists(parts, site, may_grow=False)
        elif is_named and all(map(is_dict, parts)):
            self._unite_part_tables(parts, site, is_named=True)
        else:
            return self._choose(parts, site)
        return parts[0]

    def _unite_named(self, nodes: list[Any], field: str, site: _Site) -> None:
        if not any(field in each for each in nodes) or any("state" in each for each in nodes):
            return
        graph = self._graph
        for node in nodes:
            if field not in node:
                node[field] = graph.adopt({}, graph.piece_of(node))
        tables = [node[field] for node in nodes]
        if field == "attributes":  # `self.head = None` is an attribute, and would hide another rank's layer.
            for name in {name for node in nodes for members in _MEMBERS for name in node.get(members, ())}:
                for table in tables:
                    table.pop(name, None)
        self._unite_part_tables(
            tables, site, is_named=field in _MEMBERS, are_own=site.is_split and field == "attributes"
        )

    def _unite_part_tables(self, tables: list[Any], site: _Site, **manner: bool) -> None:
        self._unite_dicts(tables, site, **manner)
        for table in tables[1:]:
            self._graph.merge(table, tables[0], gives_way=False)
