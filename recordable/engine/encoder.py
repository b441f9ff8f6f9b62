"""Walk an object tree once, and turn it into records and arrays."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from recordable.checkpoint import folders
from recordable.checkpoint.plan import File, Part
from recordable.engine.builder import (
    Array,
    Attached,
    Fields,
    FolderNames,
    Mark,
    RecordBuilder,
    Seen,
    is_json,
    is_mapping,
    replace_node,
)
from recordable.engine.chains import Chains, Mention, too_deep
from recordable.engine.codec import Codec, Folder, Unstorable
from recordable.engine.context import SaveContext
from recordable.engine.leeway import Gaps, Leeway
from recordable.engine.registry import codec_for, codec_named
from recordable.errors import UnsupportedError, is_unexpected
from recordable.format import layout
from recordable.format.manifest import Manifest
from recordable.format.nodes import PLAIN
from recordable.format.packing import MANY_ITEMS
from recordable.format.strict_json import MAX_DEPTH, is_plain_key
from recordable.format.tags import Kind, declaration
from recordable.names import MAIN, full_classname, script_name
from recordable.paths import TreePath, show

T = TypeVar("T")

_MOST_OPTIONAL_RECORDS = 1000
_MOST_TOP_RECORDS = 100
_STEPS = (str, int, float, tuple, type(None))
_CONSTANTS = (bytes, str, int, tuple)
_LARGEST_REPEATED = 256
_TIES_PER_RANK = 10**9
"""The files of several ranks' `save` methods may end up in one checkpoint, where a number has one meaning."""


class _Waiting(NamedTuple):
    obj: object
    codec: Codec
    builder: RecordBuilder
    gaps: Gaps


class TreeEncoder:
    def __init__(self, context: SaveContext, nested_at: TreePath | None = None) -> None:
        self.context, self._is_nested = context, nested_at is not None
        self.manifest = Manifest("", "")
        """What is known of it before the files are laid out."""
        self.seen: dict[int, Seen] = {}
        """The identity table."""
        self.arrays: dict[int, Array] = {}
        """By the id of their node."""
        self.submodules: set[int] = set()
        """Ids of modules whose weights an enclosing module's `state_dict` covers."""
        self._builder = RecordBuilder("", "", ())
        self.path: list[Hashable] = list(nested_at or ())
        self._leeway = Leeway()
        self.builders: list[RecordBuilder] = []
        self._waiting: list[_Waiting] = []
        self._at_the_end: list[tuple[Callable[..., None], object, Fields, RecordBuilder, TreePath]] = []
        self.folders = FolderNames()
        self._open: list[object] = []
        """The objects that are being encoded, the innermost last."""
        self._chains = Chains()
        self._cache: dict[tuple[Callable[..., Any], int], tuple[Any, type]] = {}
        self._unbuilt: set[int] = set()

    def add_root(self, obj: object, *, folder: str = "", codec: Codec | None = None) -> RecordBuilder:
        self._chains.roots.append(obj := codec_for(type(obj)).unwrap(obj))
        return self._reserve(obj, codec or codec_for(type(obj)), folder and self.folders.fresh("", folder))

    def walk(self) -> None:
        """Encode the roots, and all that they hold."""
        self._encode_waiting()
        for mention in self._chains.resolve(self.seen):
            self._encode_at(mention)
        self._encode_waiting()
        for finish, obj, node, builder, path in self._at_the_end:
            self._builder, self.path = builder, list(path)
            finish(obj, node, self)
        self._mark_ties()

    def records(self) -> list[str]:
        """Return the paths of the records, those that a user's `save` has written included."""
        files = (file.path for builder in self.builders for file in builder.files)
        return [*(builder.file for builder in self.builders), *filter(layout.is_record, files)]

    # What codecs call.

    def encode(self, value: object, key: Hashable) -> Any:
        """The node for the value that lies under `key`."""
        if type(value) in PLAIN and self._builder.take(value):
            return value
        self.path.append(key)
        try:
            return self._encode_object(value)
        finally:
            self.path.pop()

    def encode_here(self, value: object) -> Any:
        """The node for a value that adds no step to the path."""
        return value if self._builder.take(value) else self._encode_object(value)

    def _encode_object(self, value: object) -> Any:
        if seen := self.seen.get(id(value)):
            if id(value) in self._unbuilt:
                raise Unstorable(f"it is a {type(value).__name__} that would have to be built out of itself")
            return self._builder.reference(seen.builder, seen.node)
        codec = codec_for(type(value))
        if (inner := codec.unwrap(value)) is not value:
            return self.encode_here(inner)
        if (folder := codec.folder(value)) is not Folder.NEVER and self._deserves(folder):
            keys = tuple(self.path[len(self._builder.place) :])
            builder = self._reserve(value, codec, self.folders.below(self._builder.folder, keys))
            if folder is Folder.AS_TOP_ENTRY:  # In its turn, so that later entries refer to it.
                self._encode_inner_record(self._waiting.pop())
            return {"$": "record", "record": self._builder.relative(builder.file)}
        # What a constructor is given has to be whole by then, which a reference ahead would not ensure.
        can_wait = len(self._open) >= self._chains.deep and codec.has_identity and not self._unbuilt
        if can_wait and self._chains.has_a_better_place(value, self._open):
            return self._refer_ahead(value)
        return self._fill(value, codec, _blank(codec))

    # These two use no comprehension, whose frames would bring the deepest tree to Python's own limit.

    def encode_items(self, items: Iterable[object]) -> list[Any]:
        if len(items := list(items)) >= MANY_ITEMS and self._builder.take_all(items):
            return items
        nodes = []
        for index, item in enumerate(items):
            nodes.append(self.encode(item, index))
        return nodes

    def encode_fields(self, fields: Mapping[str, object]) -> dict[str, Any]:
        if len(fields) >= MANY_ITEMS and self._builder.take_all(fields.values()):
            return dict(fields)
        nodes = {}
        for name, value in fields.items():
            nodes[name] = self.encode(value, name)
        return nodes

    def encode_dict(self, items: Mapping[Any, object]) -> Fields:
        """A JSON object where the keys allow it. The mapping's own identity is not recorded."""
        if all(map(is_plain_key, items)):
            self._builder.text_bytes += sum(map(len, items))
            return self.encode_fields(items)
        pairs = []
        for index, (key, value) in enumerate(items.items()):
            step, key_node = key if isinstance(key, _STEPS) else index, key
            if not self._builder.take(key):
                with self.scope(allows_gaps=False):
                    key_node = self.encode(key, step)
            pairs.append([key_node, self.encode(value, step)])
        return {"$": "dict", "pairs": pairs}

    def name(self, obj: Any, name: str | None = None) -> str:
        """Note that loading will import a class, or a function of the given name."""
        name = name or self.per_class(full_classname, obj)
        # A resume keeps a module's attributes, and leaves a user's `load` to trust its own package.
        if self.context.classes.setdefault(name, obj) is not obj:
            self.context.namesakes[id(obj)] = name, obj
        if not (self.submodules or self._is_nested):
            self.context.restored_classes[name] = None
        if self._builder.script is None and getattr(obj, "__module__", None) in MAIN:
            self._builder.script = script_name()
        return name

    def per_class(self, compute: Callable[[Any], T], cls: type) -> T:
        """Return `compute(cls)`, which is called once in a save. The class may have changed by the next."""
        if (known := self._cache.get(key := (compute, id(cls)))) is None:
            known = self._cache[key] = compute(cls), cls
        return known[0]

    @property
    def takes_shards(self) -> bool:
        """Whether all ranks are encoding this, so that each can add its shard of a tensor."""
        return self.context.is_collective and not self._is_nested

    def is_stored_once(self, value: object) -> bool:
        """Whether a constant is so large that further mentions should refer to the first.

        Not with several ranks, where all mentions of an object take the value that one of them has on rank 0.
        """
        is_large = isinstance(value, _CONSTANTS) and sys.getsizeof(value) > _LARGEST_REPEATED
        return is_large and not self.context.is_collective

    def is_root(self, node: Fields) -> bool:
        return node is self._builder.root

    def node_of(self, value: object) -> Any:
        """Return the node of an object that is stored already, else None."""
        seen = self.seen.get(id(value))
        return seen and seen.node

    def stored_objects(self) -> list[object]:
        return [seen.obj for seen in self.seen.values()]

    def forget(self, value: object) -> None:
        """Let a later mention of the object store it again, rather than refer to this one."""
        del self.seen[id(value)]

    def at_the_end(self, encode: Callable[..., None], obj: object, node: Fields) -> None:
        """Finish a node once everything else is encoded."""
        self._at_the_end.append((encode, obj, node, self._builder, tuple(self.path)))

    def _array_name(self) -> str:
        return ".".join(map(str, self.path[len(self._builder.place) :]))

    def add_array(self, node: Fields, shape: Sequence[int], itemsize: int, data: Part) -> Array:
        """Store the elements of the node's array. The codec goes on to say where in memory they lie."""
        array = self.arrays[id(node)] = Array(node, self._builder, self._array_name(), shape, itemsize, data)
        return array

    def claim(self, value: object, name: str) -> None:
        """Store an encoded array in the current record under its `state_dict` name, unless it is claimed."""
        seen = self.seen.get(id(value))
        array = seen and self.arrays.get(id(seen.node))
        if array and array.home is None:
            array.home, array.name = self._builder, ".".join(filter(None, (self._array_name(), name)))

    def lend(self, value: object, owner: Fields, member: Fields) -> Fields | None:
        """Make every mention of a tensor, earlier or later, the node `member` of an object that stores it itself.

        Return that node if there has been no mention yet, for the owner to list.
        """
        seen = earlier = self.seen.get(id(value))
        if seen is None:
            seen = self.seen[id(value)] = Seen(value, self._builder, {})
        self.arrays.pop(id(seen.node), None)
        mention = seen.builder.reference(self._builder, owner)
        replace_node(seen.node, {"$": member["$"], "of": mention} | member)
        return None if earlier else seen.node

    def retag(self, node: Fields, tag: str) -> Fields:
        """Give a node another tag than its codec's, and list that tag's version in the record."""
        node["$"] = tag
        self._builder.codecs[tag] = declaration(tag).version
        return node

    def delegate(self, codec: Codec, value: object, node: Fields) -> None:
        """Let another codec fill the node, where the type alone did not tell which is right."""
        codec.encode(value, self.retag(node, codec.tag), self)

    def attach_folder(self, folder: Path) -> None:
        """Make all that a local folder holds the content of the current record's folder."""
        files, empty = folders.collect(folder, self._builder.folder)
        self._builder.files += files
        self._builder.empty_folders += empty

    def store_apart(self, field: str, name: str) -> None:
        """Put a field of the current record's root node in a JSON file of its own."""
        self._builder.field_files[field] = self._reserve_file(name)

    def attach(self, name: str, data: bytes | bytearray | memoryview) -> str:
        """Add a file to the current record, and return its name there. The data must not change."""
        name = self._reserve_file(name)
        self._builder.files.append(File.of(self._builder.path_of(name), data))
        return Attached(name)

    def _reserve_file(self, name: str) -> str:
        """A name in the current record's folder that nothing else has: `name` itself if possible."""
        if layout.is_record(name) or name.startswith(f"{self._builder.tensor_stem}-0"):
            name += "~"
        return self.folders.fresh(self._builder.folder, name).removeprefix(self._builder.path_of(""))

    def tie(self, node: Fields, obj: object, state: Callable[[], Hashable]) -> None:
        """In a nested save, number an object that other parts of the checkpoint may hold too.

        `state` tells apart an object that the user's `save` changed between two mentions.
        """
        if self._is_nested:
            number = self.context.rank * _TIES_PER_RANK + len(self.context.ties)
            node["tie"] = self.context.ties.setdefault((id(obj), state()), (number, obj))[0]

    def scope(
        self,
        *,
        allows_gaps: bool | None = None,
        allows_code_gaps: bool = False,
        splits_records: bool | None = None,
    ) -> Leeway:
        return self._leeway.narrowed(allows_gaps, allows_code_gaps, splits_records)

    @contextmanager
    def ingredients_of(self, obj: object) -> Iterator[None]:
        """Around what has to exist before `obj` can, and so cannot refer to it."""
        self._unbuilt.add(id(obj))
        try:
            yield
        finally:
            self._unbuilt.discard(id(obj))

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Forget all that was encoded in the block if it raises `Unstorable`."""
        mark = self._mark()
        try:
            yield
        except Unstorable:
            mark.roll_back()
            raise

    def shell(self, value: object, failure: Unstorable) -> Fields:
        """Return a pickle or a gap for the structure of an object whose state is stored beside it."""
        seen = self.seen.get(id(value))
        with self.scope(allows_gaps=True):
            node = self._fall_back(value, {}, failure)
        if seen:  # Pickling it has made the pickle its node.
            self.seen[id(value)] = seen
        return node

    def _mark(self) -> Mark:
        queues = (self.builders, self._waiting, self._at_the_end, self._chains.mentions, self._builder.files)
        return Mark(self.seen, self.arrays, *queues, *self.context.tables)

    def _fall_back(self, value: object, node: Fields, failure: Unstorable) -> Fields:
        """Make the node a pickle or a gap, in place, since other records may refer to it."""
        if self.context.options.pickle_fallback and (pickler := codec_named("pickle")):
            replace_node(node, {"$": pickler.tag})
            mark = self._mark()
            try:
                self._run_codec(value, pickler, node)
            except Unstorable:
                mark.roll_back()
            else:
                self.context.pickled.append(show(self.path))
                return node
        gaps = self._leeway.gaps
        if failure.is_essential or not (gaps.anything or (gaps.code and failure.is_code)):
            raise failure
        replace_node(node, self.gap(str(failure)))
        if not self.context.options.pickle_fallback:
            self.context.gaps_for_pickle[show(self.path)] = failure.is_code
        return node

    def gap(self, reason: str, *keys: Hashable) -> Fields:
        """Return the node for a value that is not stored: the current one, or the one under `keys`."""
        path = [str(key) for key in (*self.path, *keys)]
        self.context.gaps.setdefault(show(path), reason)
        return {"$": "gap", "path": path, "reason": reason}

    # The walk.

    def _deserves(self, folder: Folder) -> bool:
        if folder is Folder.ALWAYS:
            return True
        if folder is Folder.AS_TOP_ENTRY:
            is_top = (
                len(self._open) == 1 and self._builder is self.builders[0] and is_mapping(self._builder.root)
            )
            if not is_top or self._builder.field_files or len(self.builders) >= _MOST_TOP_RECORDS:
                return False
        return self._leeway.splits_records and len(self.builders) < _MOST_OPTIONAL_RECORDS

    def _reserve(self, obj: object, codec: Codec, parent: str) -> RecordBuilder:
        name = layout.folder_for_class(full_classname(codec.stored_class(obj)))
        folder = f"{parent}/{name}" if parent else name
        saves_itself = codec.declared.kind is Kind.CUSTOM_SAVE
        file = folder + layout.RECORD_SUFFIX if saves_itself else f"{folder}/{layout.RECORD}"
        builder = RecordBuilder(folder, file, tuple(self.path), _blank(codec))
        if codec.has_identity and not is_json(obj):
            self.seen[id(obj)] = Seen(obj, builder, builder.root)
        self.builders.append(builder)
        self._waiting.append(_Waiting(obj, codec, builder, self._leeway.gaps))
        return builder

    def _encode_waiting(self) -> None:
        # Every entry of a mapping is reserved before any is encoded. So a scheduler that is listed
        # before its optimizer refers to the optimizer's record instead of swallowing it.
        while self._waiting:
            batch, self._waiting = self._waiting, []
            for waiting in sorted(batch, key=lambda each: not each.codec.goes_first):
                self._encode_record(waiting)

    def _encode_record(self, waiting: _Waiting) -> None:
        obj, codec, self._builder, self._leeway.gaps = waiting
        self.path = list(self._builder.place)
        self._builder.root = obj if is_json(obj) else self._fill_or_refuse(obj, codec, self._builder.root)

    def _encode_inner_record(self, waiting: _Waiting) -> None:
        outer = self._builder, self.path
        try:
            self._encode_record(waiting)
        finally:
            self._builder, self.path = outer

    def _refer_ahead(self, value: object) -> Fields:
        place = self._builder, tuple(self.path), len(self._open)
        mention = Mention(value, {"$": "ref"}, *place, self._leeway.gaps, self._leeway.splits_records)
        self._chains.mentions.append(mention)
        return mention.node

    def _encode_at(self, mention: Mention) -> None:
        """Store an object in the place of a reference to it."""
        obj, node, self._builder, path, depth, self._leeway.gaps, splits_records = mention
        self.path, self._open = list(path), [None] * depth
        replace_node(node, {"$": (codec := codec_for(type(obj))).tag})
        # It is too late for an object around it to become a gap, so this one does.
        with self.scope(allows_gaps=mention.gaps.is_caught or None, splits_records=splits_records):
            self._fill_or_refuse(obj, codec, node)
        self._open = []

    def _fill_or_refuse(self, value: object, codec: Codec, node: Any) -> Any:
        try:
            return self._fill(value, codec, node)
        except Unstorable as failure:
            raise UnsupportedError(
                f"Cannot store {show(failure.path or ())}: {failure}.",
                path=show(failure.path or ()),
                remedy="Leave it out, add support for its type with `recordable.register`, or pass "
                "pickle_fallback=True.",
            ) from failure.__cause__

    def _fill(self, value: object, codec: Codec, node: Any) -> Any:
        gaps = self._leeway.gaps
        if not (gaps.anything or gaps.code or self.context.options.pickle_fallback):
            self._run_codec(value, codec, node)
            return node
        mark = self._mark()
        try:
            self._run_codec(value, codec, node)
        except Unstorable as failure:
            mark.roll_back()
            return self._fall_back(value, node if isinstance(node, dict) else {}, failure)
        return node

    def _run_codec(self, value: object, codec: Codec, node: Any) -> None:
        if len(self._open) >= MAX_DEPTH:
            raise too_deep(self.path)
        if codec.has_identity or self.is_stored_once(value):
            self.seen[id(value)] = Seen(value, self._builder, node)
        if codec.tag not in self._builder.codecs:
            self._builder.codecs[codec.tag] = codec.declared.version
            self.context.packages.update(codec.tag.split(".")[:-1][:1])
        self._open.append(value)
        try:
            codec.encode(value, node, self)
        except Unstorable as failure:
            failure.path = failure.path or tuple(self.path)
            raise
        except Exception as error:
            if not is_unexpected(error):
                raise
            place, kind = show(self.path), type(value).__name__
            raise UnsupportedError(f"Cannot store the {kind} at {place}: {error!r}", path=place) from error
        finally:
            self._open.pop()

    def _mark_ties(self) -> None:
        versions = Counter(id(obj) for _, obj in self.context.ties.values())
        for number, obj in self.context.ties.values():
            if not self._is_nested and versions[id(obj)] == 1 and (seen := self.seen.get(id(obj))):
                seen.node["tie"] = number


def _blank(codec: Codec) -> Any:
    return [] if codec.tag == "list" else {"$": codec.tag}
