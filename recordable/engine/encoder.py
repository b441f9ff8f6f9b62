"""Walk an object tree once, and turn it into a plan of files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recordable import settings
from recordable.checkpoint import layout
from recordable.checkpoint.manifest import Manifest
from recordable.checkpoint.plan import File, Plan
from recordable.checkpoint.records import Node, Tagged
from recordable.checkpoint.strict_json import MAX_DEPTH, is_plain_key
from recordable.engine.codec import Codec, Folder, Unstorable, codec_for, codec_named
from recordable.engine.drafts import Draft, FolderNames, Mark, is_mapping, is_plain
from recordable.engine.memory import uncollected
from recordable.engine.packing import Array, lay_out
from recordable.errors import RecordableError, UnsupportedError
from recordable.names import MAIN, full_classname, package_of, script_name
from recordable.paths import TreePath, show
from recordable.trust.origins import installed
from recordable.trust.preview import unvetted

_MOST_OPTIONAL_RECORDS = 1000
_MOST_TOP_RECORDS = 100


@dataclass
class Job:
    """What one save shares with the saves that join it from inside a user's `save` method."""

    scratch: Callable[[], Path]
    """Makes an empty local folder that lasts as long as the save."""
    classes: dict[str, None] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)
    gaps: dict[str, str] = field(default_factory=dict)
    pickled: list[str] = field(default_factory=list)
    ties: dict[Hashable, tuple[int, object]] = field(default_factory=dict)
    """Numbers for the objects that joined saves wrote a copy of, so that loading can unite them."""


class Seen(NamedTuple):
    obj: object  # Held, so that no other object gets its id.
    draft: Draft
    node: Node


class _Waiting(NamedTuple):
    obj: object
    codec: Codec
    draft: Draft
    allows_gaps: bool


class Encoder:
    def __init__(self, job: Job, *, joined_at: TreePath | None = None) -> None:
        self.job, self.is_joined = job, joined_at is not None
        self.seen: dict[int, Seen] = {}
        """The identity table."""
        self.arrays: dict[int, Array] = {}
        """By the id of their node."""
        self.submodules: set[int] = set()
        """Ids of modules whose weights an enclosing module's `state_dict` covers."""
        self.places: dict[int, TreePath] = {}
        """Where the objects are that ranks have their own of, and must tell each other about."""
        self.draft = Draft("", "", ())
        self.path: list[Hashable] = list(joined_at or ())
        self.allows_gaps = False
        self.splits_records = True
        self._drafts: list[Draft] = []
        self._waiting: list[_Waiting] = []
        self._folders = FolderNames()
        self._depth = 0
        self._unbuilt: set[int] = set()
        self.pickles = settings.current().pickle_fallback

    def add_root(self, obj: object, *, folder: str = "", codec: Codec | None = None) -> Draft:
        obj = codec_for(type(obj)).unwrap(obj)
        return self._reserve(obj, codec or codec_for(type(obj)), folder and self._folders.fresh("", folder))

    def add_bare_root(self, entries: Mapping[Any, object], name: str) -> Draft:
        """A mapping whose entries get folders at the top, with no class folder around them."""
        draft = self.add_root(dict(entries))
        draft.folder, draft.file, draft.tensor_stem = "", name + layout.RECORD_SUFFIX, name
        return draft

    def walk(self) -> None:
        """Encode the roots, and all that they hold."""
        # Every entry of a mapping is reserved before any is encoded. So a scheduler that is listed
        # before its optimizer refers to the optimizer's record instead of swallowing it.
        while self._waiting:
            batch, self._waiting = self._waiting, []
            for waiting in sorted(batch, key=lambda each: not each.codec.goes_first):
                with uncollected(not waiting.codec.runs_user_code):
                    self._encode_record(waiting)

    def finish(self, root: Draft, root_class: str, tensor_files: list[File] | None = None) -> Plan:
        """The plan. `tensor_files` are for a caller that has laid out the arrays itself."""
        self.walk()
        self._mark_ties()
        with uncollected():
            files = lay_out(self.arrays.values()) if tensor_files is None else list(tensor_files)
            for draft in self._drafts:
                files += [*draft.files, *draft.description()]
        job = self.job
        packages = {name: installed(name) for name in sorted({*job.packages, *map(package_of, job.classes)})}
        manifest = Manifest(
            root=root.file,
            root_class=root_class,
            empty_folders=[folder for draft in self._drafts for folder in draft.empty_folders],
            classes=sorted(job.classes),
            packages={name: package for name, package in packages.items() if package},
            unvetted=unvetted(job.classes),
            gaps=list(job.gaps),
            pickled=job.pickled,
        )
        return Plan(files, manifest)

    # What codecs call.

    def encode(self, value: object, key: Hashable) -> Node:
        """The node for the value that lies under `key`."""
        if is_plain(value):
            return value
        self.path.append(key)
        try:
            return self._encode_object(value)
        finally:
            self.path.pop()

    def encode_here(self, value: object) -> Node:
        """The node for a value that adds no step to the path."""
        return value if is_plain(value) else self._encode_object(value)

    def _encode_object(self, value: object) -> Node:
        if seen := self.seen.get(id(value)):
            if id(value) in self._unbuilt:
                raise Unstorable(f"it is a {type(value).__name__} that would have to be built out of itself")
            return self.draft.reference(seen.draft, seen.node)
        codec = codec_for(type(value))
        if (inner := codec.unwrap(value)) is not value:
            return self.encode_here(inner)
        if self._deserves_folder(value, codec):
            keys = tuple(self.path[len(self.draft.place) :])
            draft = self._reserve(value, codec, self._folders.below(self.draft.folder, keys))
            if codec.folder(value) is Folder.AS_TOP_ENTRY:  # In its turn, so that later entries refer to it.
                self._encode_inner_record(self._waiting.pop())
            return {"$": "record", "record": self.draft.relative(draft.file)}
        return self._fill(value, codec, _blank(value, codec))

    # These two use no comprehension, whose frames would bring the deepest tree to Python's own limit.

    def encode_items(self, items: Iterable[object]) -> list[Node]:
        nodes = []
        for index, item in enumerate(items):
            nodes.append(self.encode(item, index))
        return nodes

    def encode_fields(self, fields: Mapping[str, object]) -> dict[str, Node]:
        nodes = {}
        for name, value in fields.items():
            nodes[name] = self.encode(value, name)
        return nodes

    def encode_dict(self, items: Mapping[Any, object]) -> Tagged:
        """A JSON object where the keys allow it. The mapping's own identity is not recorded."""
        if all(map(is_plain_key, items)):
            return self.encode_fields(items)
        pairs = []
        for index, (key, value) in enumerate(items.items()):
            step = key if isinstance(key, str | int | float | tuple | None) else index
            with self.scope(allows_gaps=False):
                key_node = self.encode(key, step)
            pairs.append([key_node, self.encode(value, step)])
        return {"$": "dict", "pairs": pairs}

    def name(self, obj: Any, name: str | None = None) -> str:
        """Note that loading will import a class, or a function of the given name."""
        name = name or full_classname(obj)
        self.job.classes[name] = None
        if getattr(obj, "__module__", None) in MAIN:
            self.draft.script = script_name()
        return name

    def note_place(self, obj: object) -> None:
        self.places[id(obj)] = tuple(self.path)

    def array_name(self) -> str:
        return ".".join(map(str, self.path[len(self.draft.place) :]))

    def add_array(self, array: Array) -> None:
        self.arrays[id(array.node)] = array

    def claim(self, value: object, name: str) -> None:
        """Store an encoded array in the current record under its `state_dict` name, unless it is claimed."""
        seen = self.seen.get(id(value))
        array = seen and self.arrays.get(id(seen.node))
        if array and array.home is None:
            array.home, array.name = self.draft, ".".join(filter(None, (self.array_name(), name)))

    def delegate(self, codec: Codec, value: object, node: Tagged) -> None:
        """Let another codec fill the node, where the type alone did not tell which is right."""
        node["$"] = codec.tag
        self.draft.codecs[codec.tag] = codec.version
        codec.encode(value, node, self)

    def attach(self, name: str, data: bytes | bytearray | memoryview) -> str:
        """Add a file to the current record, and return its name there. The data must not change."""
        name = self.reserve_file(name)
        self.draft.files.append(File.of(self.draft.path_of(name), data))
        return name

    def reserve_file(self, name: str) -> str:
        """A name in the current record's folder that nothing else has: `name` itself if possible."""
        name = (
            f"{name}~" if layout.is_record(name) or name.startswith(f"{self.draft.tensor_stem}-0") else name
        )
        return self._folders.fresh(self.draft.folder, name).removeprefix(self.draft.path_of(""))

    def tie(self, node: Tagged, obj: object, state: Callable[[], Hashable]) -> None:
        """In a joined save, number an object that other parts of the checkpoint may hold too.

        `state` tells apart an object that the user's `save` changed between two mentions.
        """
        if self.is_joined:
            node["tie"] = self.job.ties.setdefault((id(obj), state()), (len(self.job.ties), obj))[0]

    @contextmanager
    def scope(self, *, allows_gaps: bool | None = None, splits_records: bool | None = None) -> Iterator[None]:
        before = self.allows_gaps, self.splits_records
        self.allows_gaps = before[0] if allows_gaps is None else allows_gaps
        self.splits_records = before[1] if splits_records is None else splits_records
        try:
            yield
        finally:
            self.allows_gaps, self.splits_records = before

    @contextmanager
    def ingredients_of(self, obj: object) -> Iterator[None]:
        """Around what has to exist before `obj` can, and so cannot refer to it."""
        self._unbuilt.add(id(obj))
        try:
            yield
        finally:
            self._unbuilt.discard(id(obj))

    def mark(self) -> Mark:
        """Note how much has been encoded, so that what follows can be forgotten if it is unstorable."""
        job = self.job
        tables = (self.seen, self.arrays, job.gaps, job.classes)
        return Mark(*tables, self._drafts, self._waiting, self.draft.files, job.pickled)

    def replace(self, value: object, node: Tagged, failure: Unstorable) -> Tagged:
        """Make the node a pickle or a gap, in place, since other records may refer to it."""
        if self.pickles and (pickler := codec_named("pickle")):
            become(node, {"$": pickler.tag})
            mark = self.mark()
            try:
                self._run_codec(value, pickler, node)
            except Unstorable:
                mark.roll_back()
            else:
                self.job.pickled.append(show(self.path))
                return node
        if failure.is_essential or not self.allows_gaps:
            raise failure
        become(node, self.gap(str(failure)))
        return node

    def gap(self, reason: str) -> Tagged:
        self.job.gaps.setdefault(show(self.path), reason)
        return {"$": "gap", "path": [str(key) for key in self.path], "reason": reason}

    # The walk.

    def _deserves_folder(self, value: object, codec: Codec) -> bool:
        folder = codec.folder(value)
        if folder is Folder.NEVER or folder is Folder.ALWAYS:
            return folder is Folder.ALWAYS
        if folder is Folder.AS_TOP_ENTRY:
            is_top = self._depth == 1 and self.draft is self._drafts[0] and is_mapping(self.draft.root)
            if not is_top or self.draft.field_files or len(self._drafts) >= _MOST_TOP_RECORDS:
                return False
        return self.splits_records and len(self._drafts) < _MOST_OPTIONAL_RECORDS

    def _reserve(self, obj: object, codec: Codec, parent: str) -> Draft:
        name = layout.folder_name(full_classname(codec.stored_class(obj)), longest=200)
        folder = f"{parent}/{name}" if parent else name
        file = folder + layout.RECORD_SUFFIX if codec.runs_user_code else f"{folder}/{layout.RECORD}"
        draft = Draft(folder, file, tuple(self.path), _blank(obj, codec))
        if codec.has_identity and not is_plain(obj):
            self.seen[id(obj)] = Seen(obj, draft, draft.root)
        self._drafts.append(draft)
        self._waiting.append(_Waiting(obj, codec, draft, self.allows_gaps))
        return draft

    def _encode_record(self, waiting: _Waiting) -> None:
        obj, codec, self.draft, self.allows_gaps = waiting
        self.path = list(self.draft.place)
        try:
            self.draft.root = obj if is_plain(obj) else self._fill(obj, codec, self.draft.root)
        except Unstorable as failure:
            raise UnsupportedError(
                f"Cannot store {show(failure.path or ())}: {failure}. Leave it out, add support for its type "
                "with `recordable.register`, or pass pickle_fallback=True."
            ) from failure.__cause__

    def _encode_inner_record(self, waiting: _Waiting) -> None:
        outer = self.draft, self.path
        try:
            self._encode_record(waiting)
        finally:
            self.draft, self.path = outer

    def _fill(self, value: object, codec: Codec, node: Node) -> Node:
        if not (self.allows_gaps or self.pickles):
            self._run_codec(value, codec, node)
            return node
        mark = self.mark()
        try:
            self._run_codec(value, codec, node)
        except Unstorable as failure:
            mark.roll_back()
            return self.replace(value, node if isinstance(node, dict) else {}, failure)
        return node

    def _run_codec(self, value: object, codec: Codec, node: Node) -> None:
        if self._depth >= MAX_DEPTH:
            raise UnsupportedError(f"{show(self.path)} nests over {MAX_DEPTH} levels deep. Flatten it.")
        if codec.has_identity:
            self.seen[id(value)] = Seen(value, self.draft, node)
        if codec.tag not in self.draft.codecs:
            self.draft.codecs[codec.tag] = codec.version
            self.job.packages.update(codec.tag.split(".")[:-1][:1])
        self._depth += 1
        try:
            codec.encode(value, node, self)
        except Unstorable as failure:
            failure.path = failure.path or tuple(self.path)
            raise
        except (RecordableError, OSError, MemoryError):
            raise
        except Exception as error:
            if codec.runs_user_code:
                raise
            kind = type(value).__name__
            raise UnsupportedError(f"Cannot store the {kind} at {show(self.path)}: {error!r}") from error
        finally:
            self._depth -= 1

    def _mark_ties(self) -> None:
        versions = Counter(id(obj) for _, obj in self.job.ties.values())
        for number, obj in self.job.ties.values():
            if not self.is_joined and versions[id(obj)] == 1 and (seen := self.seen.get(id(obj))):
                seen.node["tie"] = number


def become(node: Tagged, other: Tagged) -> None:
    node.clear()
    node.update(other)


def _blank(value: object, codec: Codec) -> Node:
    return [] if codec.tag == "list" else {"$": codec.tag}
