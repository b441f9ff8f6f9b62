"""What a rank tells rank 0 of the tree that it has encoded. No array's bytes are sent, just samples of them."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import xxhash

from recordable.checkpoint.plan import Copies, Part
from recordable.distributed.per_rank import is_per_rank
from recordable.engine.builder import Array, Fields, RecordBuilder, nodes_in
from recordable.engine.context import SaveContext
from recordable.engine.encoder import TreeEncoder
from recordable.engine.pack import overlapping
from recordable.engine.registry import codec_for
from recordable.errors import UnsupportedError
from recordable.format.arrays import Box
from recordable.format.manifest import Manifest
from recordable.format.tags import Kind, declaration
from recordable.paths import show

Key: TypeAlias = tuple[str, int]
"""Names one of a rank's arrays, or of its per-rank objects: the file of its record there, and a position."""

_SAMPLE = 2048
_SAMPLED_AT_ONCE = 1024
_SMALLEST_MOVED = 16 << 10


class Holding(NamedTuple):
    """What a rank has of an array."""

    nbytes: int
    box: Box | None = None
    """Its shard, if it is one."""
    mesh: int = 0
    """The same number for the ranks whose shards add up to one tensor."""
    is_movable: bool = False
    """Whether any rank that holds it could write it."""
    may_differ: bool = False
    """Buffers do, between two forward passes, and so does what each rank stores its own of."""


class ArrayNode(NamedTuple):
    node: Fields
    name: str
    home: str
    """The record beside which its bytes belong."""
    same_as: Key | None
    """An earlier tensor over just the same memory."""
    is_lent: bool
    """Whether it is in the files of a module that saved itself, and so is only compared."""


@dataclass(eq=False)
class Piece:
    """One record, as one or more ranks have encoded it."""

    builder: RecordBuilder
    arrays: list[ArrayNode]
    per_rank: list[Fields]
    files: list[str]
    shared_out: list[Fields] = field(default_factory=list)
    """Optimizers that divide their state among the ranks by themselves."""
    notes: Notes | None = None
    ranks: list[int] = field(default_factory=list)

    @property
    def is_private(self) -> bool:
        """Whether each rank stores all of it for itself, so that the union needs just one rank's."""
        is_per_rank = any(node is self.builder.root for node in self.per_rank)
        return is_per_rank and not (self.builder.is_entered or self.notes)


class Notes(NamedTuple):
    """What the manifest has to know of a rank's tree."""

    classes: list[str]
    packages: list[str]
    gaps: dict[str, str]
    pickled: list[str]
    external: list[str]
    settings: dict[str, str]

    @classmethod
    def of(cls, context: SaveContext, manifest: Manifest) -> Notes:
        names = [*context.classes], sorted(context.packages)
        settings = dict(manifest.run.settings) if manifest.run else {}
        return cls(*names, dict(context.gaps), [*context.pickled], [*context.external], settings)


@dataclass
class Inventory:
    """All ranks send this. A piece itself is sent only by the first rank that has its digest."""

    roots: list[str]
    digests: dict[str, bytes]
    holdings: dict[str, list[Holding]]
    samples: dict[str, list[int]]


class OwnTree:
    """This rank's tree, in pieces."""

    def __init__(self, encoded: TreeEncoder) -> None:
        self.encoder = encoded
        self.arrays: dict[str, list[Array]] = {builder.file: [] for builder in encoded.builders}
        self.per_rank: dict[str, list[Any]] = {file: [] for file in self.arrays}
        for array in (*encoded.arrays.values(), *_lent_arrays(encoded)):
            self.arrays[array.builder.file].append(array)
        own = [seen for seen in encoded.seen.values() if is_per_rank(seen.obj)]
        for seen in own:
            self.per_rank[seen.builder.file].append(seen.obj)
        self._in_per_rank = {id(node) for seen in own for node in self._stored_in(seen.node, seen.builder)}
        self._memories: dict[Hashable, Key] = {}
        self.pieces = {builder.file: self._piece(builder) for builder in encoded.builders}
        for seen in encoded.seen.values():
            if codec_for(type(seen.obj)).is_shared_out:
                self.pieces[seen.builder.file].shared_out.append(seen.node)
        self.pieces[encoded.manifest.root].notes = Notes.of(encoded.context, encoded.manifest)

    def inventory(self) -> Inventory:
        views = {array for group in overlapping([*self.encoder.arrays.values()]) for array in group}
        alike: dict[Holding, Holding] = {}  # One object is sent once, and most layers are alike.
        holdings = {
            file: [alike.setdefault(each := self._holding(array, array in views), each) for array in arrays]
            for file, arrays in self.arrays.items()
        }
        samples = {file: list(_samples(arrays)) for file, arrays in self.arrays.items()}
        manifest = self.encoder.manifest
        return Inventory(
            [*filter(None, (manifest.root, manifest.generators))], self._digests(), holdings, samples
        )

    def portable(self, files: Iterable[str]) -> list[Piece]:
        return [_portable(self.pieces[file]) for file in files]

    def _stored_in(self, node: Any, builder: RecordBuilder) -> Iterator[Any]:
        for each in nodes_in(node):
            yield each
            if isinstance(each, dict) and each.get("$") == "record":
                inner = self._builder_of(builder.resolve(each["record"]))
                yield from self._stored_in(inner.root, inner)

    def _builder_of(self, file: str) -> RecordBuilder:
        return next(builder for builder in self.encoder.builders if builder.file == file)

    def _piece(self, builder: RecordBuilder) -> Piece:
        arrays = []
        for index, array in enumerate(self.arrays[builder.file]):
            key, home = (builder.file, index), array.home or builder
            first = self._memories.setdefault(memory, key) if (memory := _memory_of(array)) else key
            name = show((*home.place, array.name) if array.name else home.place)
            is_lent = id(array.node) not in self.encoder.arrays
            arrays.append(ArrayNode(array.node, name, home.file, None if first is key else first, is_lent))
        per_rank = list(map(self.encoder.node_of, self.per_rank[builder.file]))
        return Piece(builder, arrays, per_rank, [file.path for file in builder.files])

    def _holding(self, array: Array, is_view: bool) -> Holding:
        size, is_parameter = array.data.nbytes, array.is_frozen is not None
        is_own, is_buffer = id(array.node) in self._in_per_rank, array.home is not None and not is_parameter
        if array.shard and is_own:
            place = show((*array.builder.place, array.name))
            raise UnsupportedError(
                f"{place} is sharded over ranks, but is inside a value that is stored for each rank.",
                path=place,
                remedy="Keep it out of `PerRank`, and give it a name that no other rank's tensor has.",
            )
        if array.shard:
            return Holding(size, array.shard.box, array.shard.mesh, True, is_buffer)
        is_dense = not is_view and array.strides is None
        is_movable = size >= _SMALLEST_MOVED and is_dense and not (is_own or is_buffer)
        return Holding(size, is_movable=is_movable, may_differ=is_own or is_buffer)

    def _digests(self) -> dict[str, bytes]:
        """That of a record covers those that it mentions or shares memory with, which name its tensors."""
        sealed = {file for file, piece in self.pieces.items() if piece.is_private}
        own = {
            file: xxhash.xxh3_128_digest(pickle.dumps(file if file in sealed else _portable(piece)))
            for file, piece in self.pieces.items()
        }
        neighbours = {file: own.keys() & piece.builder.linked for file, piece in self.pieces.items()}
        for file, piece in self.pieces.items():
            for other in {array.same_as[0] for array in piece.arrays if array.same_as}:
                neighbours[file].add(other)
                neighbours[other].add(file)
        digests = {}
        for file in own:
            reached, waiting = {file}, [file]
            while waiting:
                if (each := waiting.pop()) not in sealed:
                    waiting += (new := neighbours[each] - reached)
                    reached |= new
            digests[file] = xxhash.xxh3_128_digest(b"".join(own[each] for each in (file, *sorted(reached))))
        return digests


def _memory_of(array: Array) -> Hashable:
    if array.shard:
        return array.shard.memory
    return array.address and (array.device, array.address, array.data.nbytes, tuple(array.shape))


def _portable(piece: Piece) -> Piece:
    return dataclasses.replace(piece, builder=piece.builder.portable())


def _lent_arrays(encoded: TreeEncoder) -> Iterator[Array]:
    """The parameters of modules that saved themselves. Only one rank's files are stored, so they must agree."""
    if not any(declaration(tag).kind is Kind.MEMBER for each in encoded.builders for tag in each.codecs):
        return
    from recordable.codecs.torch.weights import bytes_of_parameter

    for seen in encoded.seen.values():
        node, builder = seen.node, seen.builder
        is_member = isinstance(node, dict) and declaration(node.get("$", "dict")).kind is Kind.MEMBER
        if is_member and (data := bytes_of_parameter(seen.obj)):
            yield Array(node, builder, node.get("name", ""), node.get("shape", ()), 1, data, is_frozen=False)


def _samples(arrays: Sequence[Array]) -> Iterator[int]:
    """Both ends tell apart arrays that were never meant to be equal, at almost no cost."""
    for first in range(0, len(arrays), _SAMPLED_AT_ONCE):
        batch, copies = arrays[first : first + _SAMPLED_AT_ONCE], Copies()
        ends = [_ends(array.data, copies) for array in batch]
        copies.finish()
        for array, sample in zip(batch, ends, strict=True):
            form = array.node.get("dtype"), list(array.node.get("shape", array.shape))
            yield xxhash.xxh3_64_intdigest(repr(form).encode() + sample)


def _ends(data: Part, copies: Copies) -> bytearray:
    ends = bytearray(min(data.nbytes, 2 * _SAMPLE))
    head, tail = memoryview(ends)[:_SAMPLE], memoryview(ends)[_SAMPLE:]
    for start, target in ((0, head), (data.nbytes - len(tail), tail)):
        if target:
            copies.add(data, start, target)
    return ends
