"""A codec stores one family of types. This is the table of them."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from recordable.checkpoint.records import Node, Tagged
from recordable.families import load_family
from recordable.names import package_of
from recordable.paths import TreePath

if TYPE_CHECKING:
    from recordable.engine.decoder import Decoder
    from recordable.engine.encoder import Encoder
    from recordable.engine.restorer import Restorer

C = TypeVar("C", bound="type[Codec]")

Apply: TypeAlias = Callable[[], Any]
"""The second half of a restore: it changes the live object, and returns what belongs in its place."""


class Unstorable(Exception):
    """A codec cannot store this value. The encoder makes it a gap, a pickle or an `UnsupportedError`."""

    def __init__(self, reason: str, *, is_essential: bool = False) -> None:
        super().__init__(reason)
        self.is_essential = is_essential
        """Weights are never left out as a gap."""
        self.path: TreePath | None = None


class Folder(enum.Enum):
    """When an object is a record, with a folder of its own, rather than part of the enclosing one."""

    NEVER = enum.auto()
    AS_TOP_ENTRY = enum.auto()
    """Only directly in the root mapping, whose other entries then load without parsing this one."""
    AS_ENTRY = enum.auto()
    """Unless it is inside a module or another object that has a `state_dict`."""
    ALWAYS = enum.auto()


class Codec:
    tag: str
    """`family.name`, where the family is what `load_family` takes; a bare name is in the family `python`."""

    version = 1
    """Raised when the nodes change. `decode` goes on reading the earlier ones."""

    types: tuple[type, ...] = ()
    takes_subclasses = False

    has_identity = True
    """Whether two mentions of one object must come back as one object."""

    is_stateful = False
    """Whether `restore` treats a missing or surplus one as a mismatch rather than as changed data."""

    checks_ties = False
    """Whether `restore` checks for itself that one live object can stand for two stored ones."""

    is_sharded = False
    """Whether a rank holds only its part of one, so that only a live one can say which part to read."""

    goes_first = False
    """Whether its records are encoded ahead of others, so that what they share is described in them."""

    runs_user_code = False
    """Whether it calls the user's `save` and `load`. Their exceptions pass through unchanged, and since
    the library has no say in their folder, the record's description lies beside it."""

    unread_fields: tuple[str, ...] = ("state_dict",)
    """Fields that `decode` does not look at."""

    def folder(self, obj: Any) -> Folder:
        return Folder.NEVER

    def unwrap(self, obj: Any) -> Any:
        """What to store instead of a mere wrapper."""
        return obj

    def stored_class(self, obj: Any) -> type:
        return type(obj)

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        """Fill in `node`, which already has its tag. A field called `class` is imported on loading."""
        raise NotImplementedError

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        """Build the object. One that can be part of a cycle calls `decoder.remember` before its content."""
        raise NotImplementedError

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        """Check a live object of this codec's types against any node, changing nothing yet."""
        return restorer.by_convention(live, node, path)

    def is_same(self, live: Any, node: Tagged, restorer: Restorer) -> bool:
        """For a module's attribute, which `restore` leaves alone: false if it is seen to differ from the node."""
        return True


_by_tag: dict[str, Codec] = {}
_by_type: dict[type, Codec] = {}
_by_base: dict[type, Codec] = {}
_by_rule: list[tuple[Callable[[type], bool], Codec]] = []
_chosen: dict[type, Codec] = {}


def add(codec: Codec, *, when: Callable[[type], bool] | None = None) -> None:
    """Put a codec in the table: for its `types`, and ahead of inherited ones `when` a class passes a test."""
    _by_tag[codec.tag] = codec
    (_by_base if codec.takes_subclasses else _by_type).update(dict.fromkeys(codec.types, codec))
    if when:
        _by_rule.append((when, codec))
    _chosen.clear()


def codec(cls: C) -> C:
    """Class decorator for `add`."""
    add(cls())
    return cls


def codec_for(cls: type) -> Codec:
    if cls not in _chosen:
        inherited = codec_by_type(cls)
        by_rule = (
            None if cls in _by_type else next((each for test, each in reversed(_by_rule) if test(cls)), None)
        )
        _chosen[cls] = by_rule or inherited
    return _chosen[cls]


def codec_by_type(cls: type) -> Codec:
    """The codec of the nearest base class, whatever `save` method the class has."""
    load_family("python")
    for base in reversed(cls.__mro__):
        load_family(package_of(str(base.__module__)))
    return _by_type.get(cls) or next(_by_base[base] for base in cls.__mro__ if base in _by_base)


def codec_named(tag: str) -> Codec | None:
    if tag not in _by_tag:
        load_family("python")
        load_family(package_of(tag))
    return _by_tag.get(tag)


def has_state_dict(obj: object) -> bool:
    return callable(getattr(type(obj), "state_dict", None))
