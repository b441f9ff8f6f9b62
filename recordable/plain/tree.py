"""Restate whole trees, keeping what their nodes share, and build them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from recordable.checkpoint.handle import Checkpoint
from recordable.engine.collector import uncollected
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.format.nodes import container_base, entries, has_kind, has_tag, is_plain, is_tensor
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.logs import listed, warn
from recordable.plain.forms import restated
from recordable.settings import Options


class PlainTree:
    """The plain forms of one checkpoint's nodes. They are copies, so the stored nodes stay as they are."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.context = LoadContext(checkpoint, Options(device=options.device, mmap=options.mmap), packages={})
        """Nothing that the caller has trusted or renamed applies here."""
        self._forms: dict[int, tuple[Node, Node]] = {}
        """By the id of a node: that node, which must outlive the use of its id, and its form."""

    def form(self, node: Node) -> Node:
        """Return the plain form of a node, whose content may still be as it is stored."""
        if is_plain(node := follow(node)):
            return node
        if id(node) not in self._forms:
            nearer = restated(node) if isinstance(node, Tagged) else node
            form = self._copy(node) if nearer is node else self.form(nearer)
            self._forms[id(node)], self._forms[id(form)] = (node, form), (form, form)
        return self._forms[id(node)][1]

    def opened(self, node: Node) -> Node:
        """The same, with keys that can be loaded."""
        if container_base(form := self.form(node)) == "dict":
            self._complete([key for key, _ in entries(form)])
        return form

    def items(self, node: Node) -> dict[Any, Node]:
        """Return what indexing the plain form leads to, by key or position."""
        if container_base(form := self.opened(node)) not in ("dict", "list", "tuple", "deque"):
            return {}
        found = entries(form)
        keys = TreeDecoder(self.context).load([key for key, _ in found])
        return {key: child for key, (_, child) in zip(keys, found, strict=True)}

    def build(self, node: Node) -> Any:
        root = [node]
        with uncollected():
            met = self._complete(root)
        options = self.context.options
        decoder = TreeDecoder(self.context, device=options.device, mapped=options.mmap)
        self._read_files([form for each in met if has_tag(form := self.form(each), "attachment")], decoder)
        (value,) = decoder.load(root)
        if owners := {_owner(each) for each in met if self._is_taken_apart(each)}:
            warn(
                f"The tensors of {listed(sorted(owners))} cannot be built without that code. With plain=True, "
                "the data that was stored for each is in its place, which `load_state_dict` will not take."
            )
        return value

    def _copy(self, node: Any) -> Node:
        """What cannot be a key or a member of a set any more turns its container into a list."""
        if not isinstance(node, Tagged):
            return node.copy()  # type: ignore[no-any-return]
        if node.tag == "dict":
            pairs: list[Any] = [[self.form(key), value] for key, value in node["pairs"]]
            if self._are_keys([key for key, _ in pairs]):
                return node.with_fields(pairs=pairs)
            return [Tagged("tuple", {"items": pair}, node.record) for pair in pairs]
        if node.tag == "collection" and node["base"] != "deque":
            items = self.form(node["items"])
            is_kept = not isinstance(items, list) or (node["base"] != "dict" and self._are_keys(items))
            return node.with_fields(items=items) if is_kept else items
        return node.with_fields()

    def _are_keys(self, nodes: Sequence[Node]) -> bool:
        try:
            return len(set(map(self._as_key, nodes))) == len(nodes)
        except _Unhashable:
            return False

    def _as_key(self, node: Node) -> Hashable:
        """Return something that is equal for two nodes whose forms have come to be, as two enums' names may."""
        form = self.form(node)
        if (base := container_base(form)) in ("tuple", "frozenset"):
            return (tuple if base == "tuple" else frozenset)(self._as_key(each) for _, each in entries(form))
        if base or has_tag(form, "numpy.array", "numpy.objects", "bytearray", "array"):
            raise _Unhashable
        return form.get("value", form) if has_tag(form, "numpy.scalar") else form  # type: ignore[return-value]

    def _complete(self, nodes: list[Any]) -> list[Tagged]:
        """Put forms in the place of the nodes, and of all that they hold. Return the tagged nodes that were met."""
        met: list[Tagged] = []
        stack: list[Any] = [nodes]
        done: set[int] = set()
        while stack:  # No recursion, since references can chain objects to any depth.
            holder, places = _places(stack.pop())
            for place in places:
                stored = follow(holder[place])
                holder[place] = form = self.form(stored)
                if isinstance(stored, Tagged):
                    met.append(stored)
                if not is_plain(form) and id(form) not in done:
                    done.add(id(form))
                    stack.append(form)
        return met

    def _read_files(self, attachments: Sequence[Tagged], decoder: TreeDecoder) -> None:
        """All at once, to save round trips."""
        paths = {each: each.record.resolve(each["file"]) for each in attachments}
        read = self.context.checkpoint.files.read_whole({*paths.values()})
        contents = {path: bytes(read.pop(path)) for path in list(read)}
        for attachment, path in paths.items():
            decoder.remember(attachment, contents[path])

    def _is_taken_apart(self, node: Tagged) -> bool:
        if node.tag == "registered":
            return "dtype" in node
        return is_tensor(node) and not has_kind(self.form(node), Kind.TENSOR)


class _Unhashable(Exception):
    pass


def _places(form: Tagged | dict[str, Node] | list[Node]) -> tuple[Any, Iterable[Any]]:
    """Return what holds the nodes inside a form, and their keys in that."""
    if isinstance(form, Tagged):
        return form.fields, [name for name, _, _ in form.content()]
    return form, list(form) if isinstance(form, dict) else range(len(form))


def _owner(tensor: Tagged) -> str:
    """Return the class that knows how to build it."""
    owner = follow(tensor.get("of"))
    return (owner if isinstance(owner, Tagged) else tensor).class_name or tensor.tag
