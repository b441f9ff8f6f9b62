"""A codec stores one family of types. This is all that it may ask of the engine, and that the engine asks of it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.plan import Part
from recordable.engine.builder import Array, Fields
from recordable.engine.context import LoadContext, Placer, SaveContext
from recordable.engine.elements import Elements
from recordable.engine.plan import Operation, Stage, Value
from recordable.format.arrays import Box, StoredArray
from recordable.format.records import Node, Tagged
from recordable.format.scan import Requirements
from recordable.format.tags import Tag, declaration
from recordable.paths import TreePath
from recordable.selection import Selection
from recordable.settings import Device
from recordable.trust.importer import Importer

T = TypeVar("T")

MISSING, UNEXPECTED = "missing from the checkpoint", "stored, but not in the target"
TIED_BUT_DIFFERENT = (
    "tied to another tensor or array in the target, but stored with other values; untie it first"
)

ABSENT: Any = object()
"""Stands for a live counterpart that does not exist."""


class Unstorable(Exception):
    """A codec cannot store this value. The encoder makes it a gap, a pickle or an `UnsupportedError`."""

    def __init__(self, reason: str, *, is_essential: bool = False, is_code: bool = False) -> None:
        super().__init__(reason)
        self.is_essential = is_essential
        """Weights are never left out as a gap."""
        self.is_code = is_code
        """A function with no name may be left out of any object."""
        self.path: TreePath | None = None


class Folder(enum.Enum):
    """When an object is a record, with a folder of its own, rather than part of the enclosing one."""

    NEVER = enum.auto()
    AS_TOP_ENTRY = enum.auto()
    """Only directly in the root mapping, whose other entries then load without parsing this one."""
    AS_ENTRY = enum.auto()
    """Unless it is inside a module or another object that has a `state_dict`."""
    ALWAYS = enum.auto()


class Encoder(Protocol):
    """What a codec may call while saving. `TreeEncoder` says what each method does."""

    context: SaveContext
    path: list[Hashable]
    submodules: set[int]

    @property
    def takes_shards(self) -> bool: ...
    def encode(self, value: object, key: Hashable) -> Any: ...
    def encode_here(self, value: object) -> Any: ...
    def encode_items(self, items: Iterable[object]) -> list[Any]: ...
    def encode_fields(self, fields: Mapping[str, object]) -> dict[str, Any]: ...
    def encode_dict(self, items: Mapping[Any, object]) -> Fields: ...
    def delegate(self, codec: Codec, value: object, node: Fields) -> None: ...
    def retag(self, node: Fields, tag: str) -> Fields: ...
    def name(self, obj: Any, name: str | None = None) -> str: ...
    def per_class(self, compute: Callable[[Any], T], cls: type) -> T: ...
    def gap(self, reason: str, *keys: Hashable) -> Fields: ...
    def shell(self, value: object, failure: Unstorable) -> Fields: ...
    def add_array(self, node: Fields, shape: Sequence[int], itemsize: int, data: Part) -> Array: ...
    def claim(self, value: object, name: str) -> None: ...
    def lend(self, value: object, owner: Fields, member: Fields) -> Fields | None: ...
    def tie(self, node: Fields, obj: object, state: Callable[[], Hashable]) -> None: ...
    def attach(self, name: str, data: bytes | bytearray | memoryview) -> str: ...
    def attach_folder(self, folder: Path) -> None: ...
    def store_apart(self, field: str, name: str) -> None: ...
    def node_of(self, value: object) -> Any: ...
    def stored_objects(self) -> list[object]: ...
    def forget(self, value: object) -> None: ...
    def at_the_end(
        self, encode: Callable[[Any, Fields, Encoder], None], obj: object, node: Fields
    ) -> None: ...
    def is_stored_once(self, value: object) -> bool: ...
    def is_root(self, node: Fields) -> bool: ...
    def scope(
        self,
        *,
        allows_gaps: bool | None = None,
        allows_code_gaps: bool = False,
        splits_records: bool | None = None,
    ) -> AbstractContextManager[None]: ...
    def ingredients_of(self, obj: object) -> AbstractContextManager[None]: ...
    def undone_on_failure(self) -> AbstractContextManager[None]: ...


class Decoder(Protocol):
    """What a codec may call while loading. `TreeDecoder` says what each method does."""

    context: LoadContext
    device: Device | None

    @property
    def importer(self) -> Importer: ...
    def load(self, nodes: Sequence[Node]) -> list[Any]: ...
    def decode(self, node: Node) -> Any: ...
    def decode_items(self, items: Sequence[Node]) -> list[Any]: ...
    def decode_fields(self, fields: Mapping[str, Node]) -> dict[str, Any]: ...
    def decode_pairs(self, node: Node) -> list[tuple[Any, Any]]: ...
    def remember(self, node: Node, obj: Any) -> Any: ...
    def array(self, node: Tagged) -> Any: ...
    def cached(self, obj: object, compute: Callable[[], Any]) -> Any: ...


@dataclass(frozen=True)
class Scope:
    """How much one restore takes in."""

    selection: Selection
    is_whole: bool
    """Whether it is of the whole checkpoint, with no selector."""
    is_strict: bool = True
    is_collective: bool = False
    has_other_ranks: bool = False
    """Whether this process is one of several, whether or not they restore together."""
    is_resume: bool = False
    attributes: bool = False


class Holds(Protocol):
    """What a codec may ask about all that a live value reaches. `Holdings` says what each method does."""

    def state(self, value: object) -> bool: ...
    def stateful(self, value: object) -> bool: ...
    def trained(self, value: object) -> bool: ...
    def weights(self, value: object) -> bool: ...


class Matcher(Protocol):
    """What a codec may call while matching. None of it changes a live object. `TreeMatcher` says what each does."""

    context: LoadContext
    scope: Scope
    in_place: bool
    replaces_custom_save: bool
    orphans: set[int]
    moved: set[int]
    former_names: dict[int, str]
    weights_by_name: dict[int, dict[str, Node]]
    adopted: dict[Hashable, Any]
    resizable: set[int]

    @property
    def holds(self) -> Holds: ...
    def holds_by_now(self, live: object) -> Holds: ...
    @property
    def placement(self) -> Placer: ...
    def match(
        self, live: Any, node: Node, path: TreePath, *, in_place: bool = False, always: bool = False
    ) -> Value: ...
    def replace(self, live: Any, node: Node, path: TreePath) -> Value: ...
    def add(self, operation: Operation) -> Value: ...
    def defer(self, match: Callable[..., object], *arguments: Any, stage: Stage = Stage.REST) -> None: ...
    def attempt(
        self, match: Callable[..., object], *arguments: Any, obeys_selectors: bool = False
    ) -> None: ...
    def selects(self, path: TreePath) -> bool: ...
    def selects_all_below(self, path: TreePath) -> bool: ...
    def leave_alone(self, live: object) -> None: ...
    def is_paired(self, live_or_node: object) -> bool: ...
    def is_spoken_for(self, live: object) -> bool: ...
    def is_left_to(self, holder: Tagged, live: object, node: Node) -> bool: ...
    def entries(self, node: Node) -> dict[Any, Node]: ...
    def pair(self, live: object, node: Node, path: TreePath) -> None: ...
    def refer(self, live: object, node: Node, path: TreePath) -> None: ...
    def pass_over(self, live: object, node: Node, path: TreePath) -> Value: ...
    def excuse(self, live: object) -> None: ...
    def redirect(self, node: Node, inner: Node) -> None: ...
    def redirected(self, node: Node) -> Node: ...
    def counterpart(self, node: Node) -> Any: ...
    def stand_in(self, value: object, node: Node, *, is_live: bool = True) -> None: ...
    def first_target(self, node: Tagged, live: object) -> Any: ...
    def first_source(self, key: Hashable, node: Tagged) -> Tagged: ...
    def needs(self, node: Node) -> Requirements: ...
    def holds_state(self, node: Node) -> bool: ...
    def load(self, *nodes: Node) -> list[Any]: ...
    def preview(self, node: Node) -> Any: ...
    def means(self, name: str, cls: type) -> bool: ...
    def supply(self, live: object, *, deeply: bool = False) -> None: ...
    def expect(self, owner: object, loaded: object, path: TreePath) -> None: ...
    def missing(self, path: TreePath) -> None: ...
    def unexpected(self, path: TreePath) -> None: ...
    def different(self, path: TreePath) -> None: ...
    def changed_default(self, path: TreePath) -> None: ...
    def mismatch(self, live: object, path: TreePath, problem: str) -> Value: ...
    def wrong_kind(self, live: object, node: Node, path: TreePath) -> Value: ...


class Codec:
    tag: str
    """`plugin.name`, or a bare name for Python's own types. `format/tags.py` declares its fields."""

    types: tuple[type, ...] = ()
    takes_subclasses = False

    has_identity = True
    """Whether two mentions of one object must come back as one object."""

    checks_ties = False
    """Whether `match` checks for itself that one live object can stand for two stored ones."""

    is_sharded = False
    """Whether a rank holds only its part of one, so that only a live one can say which part to read."""

    is_shared_out = False
    """Whether its objects are optimizers that divide their state among however many ranks there are."""

    is_generator = False
    """Whether its objects are random generators."""

    is_training_state = False
    """Whether its objects change as a job runs, like an environment, although they have no `state_dict`.

    A resume fills one that a module merely holds, and reports one that was left out as a gap.
    """

    is_config = False
    """Whether its objects hold only settings. What is excluded of one stays, whatever else holds a part of it."""

    goes_first = False
    """Whether its records are encoded ahead of others, so that what they share is described in them."""

    @functools.cached_property
    def declared(self) -> Tag:
        return declaration(self.tag)

    # Saving and loading.

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def unwrap(self, obj: Any) -> Any:
        """What to store instead of a mere wrapper."""
        return obj

    def stored_class(self, obj: Any) -> type:
        return type(obj)

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        """Fill in `node`, which already has its tag. A field called `class` is imported on loading."""
        raise NotImplementedError

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        """Build the object. One that can be part of a cycle calls `decoder.remember` before its content."""
        raise NotImplementedError

    # Restoring.

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """Check a live object of this codec's types against any node, and add the operations that will fill it."""
        return matcher.replace(live, node, path)

    def device_of(self, live: Any) -> str | None:
        """The device that a live object's elements are on, or that it names."""
        return None

    # Accounting for what no operation consumed. A codec only shows its objects; the engine compares.

    def live_part(self, live: Any, name: str) -> Any:
        """What `encode` would put in this field of a node, or `ABSENT`. For `items`, a mapping or a sequence."""
        if name == "attributes":
            return getattr(live, "__dict__", {})
        if name == "state_dict" and has_state_dict(live):
            return live.state_dict()
        return live if name == "items" else ABSENT

    def entries(self, live: Any) -> Mapping[Any, Any] | None:
        """The items of a container that computes its values when they are read, just as it holds them."""
        return None

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        """Whether the plain values under an attribute can change no result. Its arrays always count."""
        return False

    def comes_to(self, live: Any, name: Hashable, stored: Node) -> bool:
        """Whether an attribute that is not set yet will take the stored value when the object is used."""
        return False

    def settings(self, live: Any) -> Mapping[Any, Any]:
        """The parts in which a resume could overwrite what the script has set, by their steps in a path."""
        return {}

    def is_progress(self, live: Any, name: str) -> bool:
        """Whether a module's plain attribute is known to be training state, which a resume brings back."""
        return False

    def is_hook(self, name: str) -> bool:
        """Whether an attribute holds hooks, which are always the live object's own."""
        return False

    def steps(self, key: Hashable) -> TreePath:
        """The steps of a path that one key of its node stands for."""
        return (key,)

    def are_equal(self, live: Any, loaded: Any) -> bool | None:
        """Whether a live object has the value of a loaded one. None leaves it to a comparison of their states."""
        return None


@dataclass
class SharedMemory:
    """Memory that several loaded arrays are views of."""

    memory: memoryview
    owners: dict[str, Any] = field(default_factory=dict)
    """What holds these bytes on each device, for codecs that keep track."""


class Upload(NamedTuple):
    """Stored elements, or a box of them, and the array on an accelerator that they go into."""

    stored: StoredArray
    target: Any
    box: Box | None = None


class ArrayCodec(Codec):
    """A codec whose nodes have their elements in tensor files."""

    allocates_shared = False
    """Whether memory shared with other kinds of array must come from this one."""

    def device(self, node: Tagged, decoder: Decoder) -> str:
        return "cpu"

    def allocate(self, dtype: Any, shape: Sequence[int]) -> tuple[Any, memoryview]:
        """Return a new row-major array on the CPU, and its memory."""
        raise NotImplementedError

    def allocate_shared(self, nbytes: int) -> SharedMemory:
        return SharedMemory(memoryview(bytearray(nbytes)))

    def view(
        self,
        stored: StoredArray,
        shared: SharedMemory,
        offset: int,
        strides: Sequence[int] | None,
        device: str,
    ) -> Any:
        raise NotImplementedError

    def arranged(self, array: Any, strides: Sequence[int] | None, device: str) -> Any:
        """Return a copy of a row-major array with these strides, on this device."""
        return array

    def box_of(self, live: Any) -> Box | None:
        """The part of a sharded array that this rank holds."""
        return None

    def elements_of(self, live: Any) -> Elements | None:
        """None if it has none, or they do not simply lie in memory."""
        return None

    def open_memory(self, live: Any, stored: StoredArray) -> tuple[int, memoryview] | None:
        """Return the address and bytes of a live array to be overwritten, if it is laid out as stored."""
        return None

    def upload_target(self, live: Any) -> Any:
        """Return the elements of a live array as `upload` takes them, or None if it does not."""
        return None

    def allocate_on(self, device: str, stored: StoredArray) -> Any:
        """Return a new array for `upload` to fill, with the stored strides, or None if it cannot on that device."""
        return None

    def upload(self, uploads: Sequence[Upload], checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def copy_into(self, live: Any, loaded: Any) -> None:
        raise NotImplementedError

    def move(self, holders: Sequence[Any], destinations: Sequence[tuple[Any, str]]) -> None:
        """Send each of these arrays, which stay the same objects, to its device. `holders` are what has them."""
        raise NotImplementedError


def has_state_dict(obj: object) -> bool:
    return callable(getattr(type(obj), "state_dict", None))


def shape_difference(live: Any, node: Tagged) -> str:
    return f"stored with shape {node['shape']}, but the target has {list(live.shape)}"
