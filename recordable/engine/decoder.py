"""Build objects from records: first check all that it takes, then read the arrays, then build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from recordable import settings
from recordable.checkpoint.manifest import Package
from recordable.checkpoint.parallel import on_a_new_stack
from recordable.checkpoint.records import LINKS, Node, Record, Records, Tagged, too_new
from recordable.engine import blame
from recordable.engine.codec import Codec, codec_named
from recordable.engine.live import positions
from recordable.engine.memory import uncollected
from recordable.engine.survey import Needs, survey
from recordable.engine.unpacking import Request, unpack
from recordable.errors import RebuildError, RecordableError, UntrustedError
from recordable.feedback import warn
from recordable.names import package_of
from recordable.paths import Selector, TreePath, show
from recordable.trust.importer import Importer
from recordable.trust.versions import version_warning

_MISSING = object()
_LEVELS_PER_STACK = 64
"""References can chain objects far more deeply than they nest, and what was saved has to load."""


@dataclass
class Source:
    """What all the decoding of one call shares."""

    records: Records
    importer: Importer
    packages: Mapping[str, Package] = field(default_factory=dict)
    at: TreePath = ()
    ties: dict[int, tuple[object, set[str]]] = field(default_factory=dict)
    """Objects that joined saves wrote several times, with the records that they were loaded from."""
    devices: dict[str, str] = field(default_factory=dict)
    """Where the tensors that were saved on each device go."""
    warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.records.check = _check_versions

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)

    def survey(self, nodes: Iterable[Node], known: Mapping[int, object] | None = None) -> Needs:
        with uncollected():
            return survey(nodes, self.records, self.packages, known or ())

    @contextmanager
    def parsing(self, record: str) -> Iterator[None]:
        """Turn whatever reading a record's nodes raises into one of this library's errors."""
        try:
            yield
        except (RecordableError, OSError, MemoryError, Warning):
            raise
        except Exception as error:
            if blame.is_users(error):
                raise
            raise blame.explained(error, record, self.records) from error


class Decoder:
    def __init__(
        self, source: Source, *, device: settings.Device | None = None, mapped: bool = False
    ) -> None:
        self.source, self.device, self._mapped = source, device, mapped
        self.records, self.importer = source.records, source.importer
        self.built: dict[int, Any] = {}
        """The identity table, by the id of each node."""
        self._arrays: dict[int, Any] = {}
        self._cache: dict[int, Any] = {}
        self._kept: list[Node] = []  # Nodes that no record holds must outlive the use of their ids.
        self._depth, self._deepest = 0, 16 * _LEVELS_PER_STACK

    def load(self, nodes: Sequence[Node]) -> list[Any]:
        self._kept += nodes
        needs = self.source.survey(nodes, self.built)
        self._check(needs)
        self._deepest += 4 * needs.node_count
        with uncollected():
            requests = [Request(node, codec, codec.device(node, self)) for node, codec in needs.arrays]
            arrays = unpack(requests, self.records, mapped=self._mapped)
            self._arrays.update((id(node), array) for node, array in arrays)
        for codec, chunked in needs.chunked.items():
            self._arrays.update(zip(map(id, chunked), codec.assemble(chunked, self), strict=True))
        return [self.decode(node) for node in nodes]

    def _check(self, needs: Needs) -> None:
        self.importer.scripts |= needs.scripts
        self.importer.check(needs.names)
        for package in needs.packages | set(map(package_of, needs.names)):
            if message := version_warning(package, self.source.packages.get(package)):
                self.source.warn_once(package, message)
        if needs.pickles and not settings.current().allow_pickle:
            places = ", ".join(show(node["path"]) for node in needs.pickles)
            raise UntrustedError(
                f"{places} is stored as a pickle, which can run any code. If you trust the checkpoint's "
                "source, pass allow_pickle=True."
            )
        unfilled = {}
        for gap in needs.gaps:
            value = _provided(tuple(gap["path"]), self.source.at)
            if value is _MISSING:
                unfilled[show(gap["path"])] = gap["reason"]
            else:
                self.remember(gap, value)
        if unfilled:
            listed = "".join(f"\n  {place}: {reason}" for place, reason in unfilled.items())
            template = ", ".join(f"{place!r}: ..." for place in unfilled)
            raise RebuildError(
                f"These values could not be stored:{listed}\n"
                f"Pass provide={{{template}}}, or `restore` into live objects."
            )

    # What codecs call.

    def decode(self, node: Node) -> Any:
        kind = type(node)
        if kind is not dict and kind is not list:
            return node
        if (built := self.built.get(id(node), _MISSING)) is not _MISSING:
            return built
        self._depth += 1
        try:
            if self._depth % _LEVELS_PER_STACK:
                return self._build(node)
            if self._depth > self._deepest:
                raise RecursionError("the references form a loop")
            return on_a_new_stack(lambda: self._build(node))
        finally:
            self._depth -= 1

    def _build(self, node: Node) -> Any:
        if type(node) is list:
            items = self.built[id(node)] = []
            items += [self.decode(item) for item in node]
            return items
        if "$" not in node:
            fields: dict[str, Any] = self.remember(node, {})
            fields.update(self.decode_fields(node))
            return fields
        if node["$"] in LINKS:
            return self.decode(self.records.follow(node))
        codec = codec_named(node["$"])
        if codec is None:
            raise self.records.malformed(node["$in"].path, f"unexpected {node['$']!r}")
        return self._run_codec(node, codec)

    def decode_fields(self, fields: Mapping[str, Node]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in fields.items()}

    def decode_pairs(self, node: Tagged) -> list[tuple[Any, Any]]:
        """The entries of what `Encoder.encode_dict` made."""
        if "$" not in node:
            return list(self.decode_fields(node).items())
        return [(self.decode(key), self.decode(value)) for key, value in node["pairs"]]

    def remember(self, node: Node, obj: Any) -> Any:
        self.built[id(node)] = obj
        self._kept.append(node)
        return obj

    def cached(self, obj: object, compute: Callable[[], Any]) -> Any:
        """Something that many nodes need to know about one built object."""
        if id(obj) not in self._cache:
            self._cache[id(obj)] = compute()
        return self._cache[id(obj)]

    def array(self, node: Tagged) -> Any:
        return self._arrays[id(node)]

    def attachment(self, node: Tagged, name: str) -> bytearray:
        (data,) = self.records.files.read_whole([node["$in"].resolve(name)]).values()
        return data

    def version(self, node: Tagged) -> int:
        record: Record = node["$in"]
        return record.codecs.get(node["$"], 1)

    def _run_codec(self, node: Tagged, codec: Codec) -> Any:
        if "tie" in node and (tied := self._tied(node)) is not _MISSING:
            return self.remember(node, tied)
        try:
            obj = codec.decode(node, self)
        except (RecordableError, OSError, RecursionError, MemoryError, Warning):
            raise
        except Exception as error:
            if codec.runs_user_code:
                blame.mark_as_users(error)
            if blame.is_users(error):
                raise
            raise RebuildError(
                f"Cannot rebuild the {node.get('class', codec.tag)} in "
                f"{self.records.files.describe(node['$in'].path)}: {error!r}. If its class has changed, migrate "
                "the state in `__setstate__`, or `restore` into a live object."
            ) from error
        if "tie" in node:
            self.source.ties.setdefault(node["tie"], (obj, {self.records.files.describe(node["$in"].path)}))
        # A tuple in a cycle is built twice, and the inner one is already in use.
        return self.built.setdefault(id(node), obj)

    def _tied(self, node: Tagged) -> Any:
        """A record that is loaded a second time gives new objects, as it would anywhere else."""
        obj, origins = self.source.ties.get(node["tie"], (_MISSING, set()))
        origin = self.records.files.describe(node["$in"].path)
        if origin in origins:
            return _MISSING
        origins.add(origin)
        return obj


def _check_versions(record: Record) -> None:
    """For the whole record, since `restore` and selectors look into nodes without decoding them."""
    for tag, version in record.codecs.items():
        with suppress(ImportError):  # Whatever needs the missing package will say so.
            if version > 1 and version > getattr(codec_named(tag), "version", 0):
                raise too_new(record, tag)


def _provided(gap: TreePath, at: TreePath) -> Any:
    """What the caller provides for a gap, or for something that holds it."""
    for spec, value in settings.current().provide.items():
        parts = tuple(map(str, Selector.parse(spec).parts))
        for start in (parts, (*map(str, at), *parts)):
            if gap[: len(start)] == start:
                return descend(value, Selector(gap[len(start) :], exact=False))
    return _MISSING


def descend(value: Any, selector: Selector, depth: int = 0) -> Any:
    """Follow the rest of a path through live objects."""
    for index in range(depth, len(selector.parts)):
        if isinstance(value, Mapping):
            value = dict(value.items())[selector.pick(index, value)]
        elif isinstance(value, list | tuple):
            items = dict(enumerate(value)) | dict(zip(positions(value), value, strict=True))
            value = items[selector.pick(index, items)]
        else:
            part = str(selector.parts[index])
            names = [part] if hasattr(value, part) else getattr(value, "__dict__", ())
            value = getattr(value, str(selector.pick(index, names)))
    return value
