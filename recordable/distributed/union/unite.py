"""Walk the ranks' trees together. The first rank's node stays in each place, and gains what only others have."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from recordable.codecs.python.identity import is_listed
from recordable.distributed.union import likeness
from recordable.distributed.union.clash import clash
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
from recordable.distributed.union.order import interleave, is_determined
from recordable.engine.builder import places_in
from recordable.format.holders import Mixture
from recordable.format.optimizers import BASE_RATES
from recordable.format.tags import MODULE_MEMBERS, Kind, Role, declaration
from recordable.paths import TreePath, show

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
    RATES = enum.auto()
    """The bare `state_dict` of a scheduler."""
    MENTIONS = enum.auto()


class _Table(enum.Enum):
    """What the entries of a dict are."""

    DATA = enum.auto()
    WEIGHTS = enum.auto()
    """A module's. Its name for a node says which node that is, wherever the node is stored."""
    SPLIT_ATTRIBUTES = enum.auto()
    """Those of a split object. Where they clash, each rank's is kept."""


class _Site(NamedTuple):
    path: TreePath = ()
    owner: TreePath | None = None
    """The object whose `state_dict` it is in. There the plain values have to agree too."""
    is_sealed: bool = False
    """Whether it is inside a value that a part of another rank's would spoil, and so is only compared."""
    is_mention: bool = False
    """Whether its nodes are stored in other places, where each stays what it is."""
    is_split: bool = False
    """Whether it is inside an object of which the ranks hold different parts, such as a pipeline's stages."""

    def at(self, key: Hashable) -> _Site:
        return self._replace(path=(*self.path, key))

    def sealed(self, applies: bool = True) -> _Site:
        return self._replace(is_sealed=True) if applies else self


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

    # Which nodes become one, and when.

    def _later(self, turn: _Turn, function: Callable[..., None], *arguments: Any) -> None:
        self._queues[turn].append((function, arguments))

    def _choose(self, nodes: Sequence[Any], site: _Site, *, are_weights: bool = False) -> Any:
        """Return the node that stays in this place, and queue the others to be united with it."""
        graph, real = self._graph, likeness.without_placeholders(self._graph, nodes)
        first, *others = (nodes[index] for index in real)
        if not is_compound(first):
            if any(each != first for each in others):
                self._note_loss(site, None, others)
            return first
        if len(real) < len(nodes) and any(
            likeness.is_layer(graph, nodes[i]) for i in {*range(len(nodes))} - {*real}
        ):
            self.holders.note_mixed(graph.follow(first), site.path, Mixture.CLASS)
        stored, mentioned = list[Any](), list[Any]()
        for node in others:
            is_mention = tag_of(node) == "ref" and not (are_weights or self._is_per_rank(node))
            (mentioned if is_mention else stored).append(node)
        if stored:
            self._later(_Turn.STORED, self._visit, first, stored, site)
        if mentioned:
            self._later(_Turn.MENTIONS, self._visit, first, mentioned, site._replace(is_mention=True))
        return first

    def _is_per_rank(self, node: Any) -> bool:
        return id(self._graph.follow(node)) in self._graph.per_rank

    def _note_loss(self, site: _Site, kept: Any, lost: Sequence[Any] = ()) -> None:
        """Plain values are the first rank's in silence, unless they are state. Arrays are judged elsewhere."""
        is_state = any(likeness.has_state_dict(self._graph.follow(n)) or self._is_per_rank(n) for n in lost)
        if site.owner is not None or is_state:
            rank = 0 if kept is None else self._graph.piece_of(kept).ranks[0]
            self.differing.setdefault(show(site.path if site.owner is None else site.owner), rank)

    def _visit(self, first: Any, others: Sequence[Any], site: _Site) -> None:
        nodes = [base := self._graph.find(first)]
        for node in map(self._graph.follow, others):
            visit = id(base), id(node), site.owner is None, site.is_sealed
            if not (is_compound(node) and likeness.are_alike(base, node)):
                self._note_loss(site, base, [node])
            elif node is not base and visit not in self._done:
                self._done.add(visit)
                nodes.append(node)
        if len(nodes) == 1:
            return
        if tag_of(base) == "torch.optimizer":
            self._later(_Turn.OPTIMIZERS, self._unite_optimizers, nodes, site)
        elif tag_of(base) == "torch.scheduler":
            optimizers = [each.get("attributes", {}).get("optimizer") for each in nodes]
            self._choose(optimizers, site.at("optimizer")._replace(owner=None))  # It may be stored in here.
            self._later(_Turn.KEYS, self._unite_schedulers, nodes, site)
        elif all(is_dict(node) and BASE_RATES in node for node in nodes):
            self._later(
                _Turn.RATES, self._unite_schedulers, nodes, site._replace(owner=site.owner or site.path)
            )
        elif is_dict(base) and any(is_compound(key) for node in nodes for key, _ in pairs_of(node)):
            self._later(_Turn.KEYS, self._unite, nodes, site)
        else:
            self._unite(nodes, site)

    def _unite_optimizers(self, nodes: list[Any], site: _Site) -> None:
        if nodes := self._unmerged(nodes):
            placeless, are_other = self._aligner.optimizers(nodes)
            for parameters in placeless:
                self._choose(parameters, site, are_weights=True)
            if are_other:
                self.holders.note_mixed(nodes[0], site.path, Mixture.PARAMETERS)
            self._unite(nodes, site._replace(is_split=are_other))

    def _unite_schedulers(self, nodes: list[Any], site: _Site) -> None:
        if nodes := self._unmerged(nodes):
            self._aligner.schedulers(nodes)
            self._unite(nodes, site)

    def _unmerged(self, nodes: list[Any]) -> list[Any]:
        base, *others = nodes
        others = [each for each in others if self._graph.find(each) is not base]
        return others and [base, *others]

    # How each kind of node is united.

    def _unite(self, nodes: list[Any], site: _Site) -> None:
        base, is_per_rank = nodes[0], self._is_per_rank(nodes[0])
        if isinstance(base, list):
            self._unite_lists(nodes, site, containers=nodes)
        elif is_dict(base):
            if "param_groups" in base and not site.is_sealed and self._unmerged(nodes):
                self._aligner.state_dicts(nodes)
            self._unite_dicts(nodes, site, _Table.DATA)
        elif not is_per_rank and tag_of(base) != "torch.device":
            self._unite_tagged(nodes, site)
        for node in nodes[1:]:
            self._graph.merge(node, base, gives_way=is_per_rank or not site.is_mention)

    def _unite_lists(self, nodes: list[list[Any]], site: _Site, containers: Sequence[Any] = ()) -> None:
        """A list of plain data is one value. Any other is united by position.

        It grows only if it holds the items of `containers`, which a note of their holders can refer to.
        """
        graph, base, may_grow = self._graph, nodes[0], bool(containers)
        if self._aligner.is_aligned(base):
            may_grow = False
        elif site.is_sealed or not any(likeness.holds_state(graph, each) for each in nodes):
            if not any(map(is_compound, base)) and all(each == base for each in nodes):
                return
            site, may_grow = site.sealed(), False
        if not may_grow and any(len(each) != len(base) for each in nodes):
            self._note_loss(site, base)
        for index in range(max(map(len, nodes)) if may_grow else len(base)):
            holders = [number for number, each in enumerate(nodes) if index < len(each)]
            items = [nodes[number][index] for number in holders]
            if may_grow:
                real = likeness.without_placeholders(graph, items)
                self._note_holders(containers, index, [containers[holders[each]] for each in real])
            item = self._choose(items, site.at(index))
            if not site.is_sealed:
                base[index : index + 1] = [item]

    def _unite_dicts(self, nodes: list[Any], site: _Site, kind: _Table) -> None:
        graph, base = self._graph, nodes[0]
        found: dict[Hashable, list[tuple[Any, Any, Any]]] = {}
        """By the name of each key: the dicts that have it, with their key and value."""
        orders = [[likeness.key_of(graph, key) for key, _ in pairs_of(node)] for node in nodes]
        for node, names in zip(nodes, orders, strict=True):
            for name, pair in zip(names, pairs_of(node), strict=True):
                found.setdefault(name, []).append((node, *pair))
        if site.is_sealed and any(len(each) < len(nodes) for each in found.values()):
            self._note_loss(site, base)
        pairs = []
        for name in orders[0] if site.is_sealed else interleave(orders):
            holders, keys, values = zip(*found[name], strict=True)
            real, place = (
                likeness.without_placeholders(graph, values),
                site.at("*" if is_compound(keys[0]) else name),
            )
            if not site.is_sealed:
                self._note_holders(nodes, name, [holders[index] for index in real])
            if is_compound(keys[0]):
                self._choose(keys, site.sealed())
            if kind is _Table.SPLIT_ATTRIBUTES and len(real) > 1:
                own = [(graph.ranks_of(holders[index]), values[index]) for index in real]
                self._later(_Turn.ATTRIBUTES, self._unite_attribute, base, own, place)
                pairs.append((keys[0], values[real[0]]))
            else:
                pairs.append((keys[0], self._choose(values, place, are_weights=kind is _Table.WEIGHTS)))
        if not site.is_sealed:
            set_pairs(base, pairs, is_tagged=any("$" in each for each in nodes))

    def _note_holders(self, containers: Sequence[Any], key: Hashable, holders: Sequence[Any]) -> None:
        lacking = (each for each in containers if not any(each is holder for holder in holders))
        is_partial = len(holders) < len(containers) and any(self._aligner.could_have(n, key) for n in lacking)
        self.holders.note_key(containers[0], key, holders, is_partial=is_partial)

    def _unite_attribute(self, holder: Any, own: list[tuple[frozenset[int], Any]], site: _Site) -> None:
        values = [value for _, value in own]
        if clash(self._graph, values, self._aligner.is_aligned):
            self.holders.note_attribute(holder, site.path, own)
        else:
            self._choose(values, site)

    def _unite_tagged(self, nodes: list[Any], site: _Site) -> None:
        """Modules, containers and plain objects gain other ranks' parts. A tensor or a data frame cannot."""
        base, content = nodes[0], declaration(nodes[0]["$"]).content
        if kind_of(base) is Kind.MODULE or likeness.has_state_dict(base):
            site = self._inside_stateful(nodes, site)
        else:
            site = site._replace(owner=None) if is_listed(base.get("class", "")) else site
            if not self._graph.array(base) and not likeness.have_same_facts(nodes):
                self._note_loss(site, base)
            site = site.sealed(tag_of(base) != "object" and kind_of(base) is not Kind.CONTAINER)
        site = site.sealed(base.get("base") in _CLOSED_CONTAINERS)
        for name in dict.fromkeys((*places_in(base), *content)):
            if content.get(name) is Role.NAMED and not site.is_sealed:
                self._unite_named(nodes, name, site)
            elif name in base or (name == "versions" and any(name in each for each in nodes)):
                base[name] = self._unite_field(nodes, name, site.sealed(name not in _OPEN_FIELDS))

    def _inside_stateful(self, nodes: list[Any], site: _Site) -> _Site:
        base, is_split = nodes[0], site.is_split
        if len(set(map(likeness.class_of, nodes))) > 1:
            self.holders.note_mixed(base, site.path, Mixture.CLASS)
            is_split = True
        is_sequence = str(likeness.class_of(base)).endswith("Sequential")
        if is_sequence and not is_determined([list(each.get("modules", ())) for each in nodes]):
            self.holders.note_mixed(base, site.path, Mixture.ORDER)
        if not is_split and tag_of(base) != "torch.optimizer":
            names = [likeness.names_in(self._graph, each.get("state_dict")) for each in nodes]
            is_split = any(each != names[0] for each in names)
        return site._replace(owner=None, is_sealed=False, is_split=is_split)

    def _unite_field(self, nodes: list[Any], name: str, site: _Site) -> Any:
        parts = [each[name] for each in nodes if name in each]
        if name == "state_dict":
            site = site._replace(owner=site.path, is_split=False)
            if kind_of(nodes[0]) is Kind.MODULE:
                return self._unite_tables(parts, site, _Table.WEIGHTS)
        elif len(parts) > 1 and all(isinstance(each, list) for each in parts):
            self._unite_lists(
                parts, site, containers=nodes if name == "items" and "fields" not in nodes[0] else ()
            )
            return parts[0]
        return self._choose(parts, site)

    def _unite_named(self, nodes: list[Any], field: str, site: _Site) -> None:
        if not any(field in each for each in nodes) or any("state" in each for each in nodes):
            return
        for node in (each for each in nodes if field not in each):
            node[field] = self._graph.adopt({}, self._graph.piece_of(node))
        tables, kind = [node[field] for node in nodes], _Table.WEIGHTS
        if field not in MODULE_MEMBERS:
            kind = _Table.SPLIT_ATTRIBUTES if site.is_split else _Table.DATA
            # `self.head = None` is an attribute, and would hide another rank's layer.
            members = {name for node in nodes for each in MODULE_MEMBERS for name in node.get(each, ())}
            for name in members:
                for table in tables:
                    table.pop(name, None)
        self._unite_tables(tables, site, kind)

    def _unite_tables(self, tables: list[Any], site: _Site, kind: _Table) -> Any:
        """For the dicts that a codec has made for a field, which nothing else mentions."""
        self._unite_dicts(tables, site, kind)
        for table in tables[1:]:
            self._graph.merge(table, tables[0], gives_way=False)
        return tables[0]
