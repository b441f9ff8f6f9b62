"""The one table of codecs: which reads a tag, and which stores a type."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from recordable.engine.codec import Codec
from recordable.errors import RebuildError
from recordable.format.manifest import Package
from recordable.format.records import Tagged
from recordable.names import package_of
from recordable.plugins import is_namesake, load_plugin

C = TypeVar("C", bound="type[Codec]")


class Priority(enum.IntEnum):
    """Of the codecs that would take a class, the highest wins. Below all is that of its nearest base class."""

    CUSTOM_SAVE = enum.auto()
    """The class has a `save` and a `load` of its own."""
    RULE = enum.auto()
    """A codec's test accepts the class. No two such tests accept the same one."""
    EXACT = enum.auto()
    """A codec lists this very class."""
    REGISTERED = enum.auto()
    """The user has registered it."""


class _Route(NamedTuple):
    priority: Priority
    accepts: Callable[[type], bool]
    codec: Codec


@dataclass
class _Registry:
    by_tag: dict[str, Codec] = field(default_factory=dict)
    by_base: dict[type, Codec] = field(default_factory=dict)
    routes: list[_Route] = field(default_factory=list)
    variants: dict[str, list[tuple[Callable[[Any], bool], Codec]]] = field(default_factory=dict)
    chosen: dict[int, tuple[Codec, weakref.ref[type]]] = field(default_factory=dict)
    """By the id of a class, until that is freed. A parametrized module has its own, which holds on to it."""


_registry = _Registry()


def add(
    codec: Codec, *, when: Callable[[type], bool] | None = None, priority: Priority = Priority.RULE
) -> None:
    """Make a codec the reader of its tag, and the writer of its `types` and of the classes that pass `when`."""
    if (taken := _registry.by_tag.setdefault(codec.tag, codec)) is not codec:
        raise ValueError(f"The tag {codec.tag!r} is taken by {type(taken).__name__}.")
    route(codec)
    if when:
        route(codec, when=when, priority=priority)


def codec(cls: C) -> C:
    """Class decorator for `add`."""
    add(cls())
    return cls


def route(
    codec: Codec, *, when: Callable[[type], bool] | None = None, priority: Priority = Priority.EXACT
) -> None:
    """Let a codec write its `types`, or else the classes that pass `when`, under a tag that another may read."""
    if when is None and codec.takes_subclasses:
        for base in codec.types:
            if (taken := _registry.by_base.setdefault(base, codec)) is not codec:
                raise ValueError(f"The subclasses of {base.__name__} are taken by {type(taken).__name__}.")
    elif when or codec.types:
        _registry.routes.append(_Route(priority, when or (lambda cls: cls in codec.types), codec))
    _registry.chosen.clear()


def add_variant(of: str, codec: Codec, accepts: Callable[[Any], bool]) -> None:
    """Let a codec take over from that of the tag `of`, for values that their class does not tell apart.

    Of those that accept a value the last one added wins, so a library's own comes before the general ones.
    """
    add(codec)
    _registry.variants.setdefault(of, []).insert(0, (accepts, codec))


def variant(of: str, value: object) -> Codec | None:
    return next((codec for accepts, codec in _registry.variants.get(of, ()) if accepts(value)), None)


def codec_for(cls: type) -> Codec:
    # A `WeakKeyDictionary` would make a reference at each look-up, and this runs for every value.
    if (chosen := _registry.chosen.get(id(cls))) is None:
        forget = functools.partial(_registry.chosen.pop, id(cls))
        chosen = _registry.chosen[id(cls)] = _best(cls, Priority), weakref.ref(cls, forget)
    return chosen[0]


def codec_by_type(cls: type) -> Codec:
    """Return the codec that a class would have if it had no `save` method, and no rule applied to it."""
    return _best(cls, (Priority.EXACT, Priority.REGISTERED))


def _best(cls: type, priorities: Iterable[Priority]) -> Codec:
    load_plugin("python")
    for base in reversed(cls.__mro__):
        load_plugin(package_of(str(getattr(base, "__module__", ""))))  # SWIG's classes have none.
    for priority in sorted(priorities, reverse=True):
        for each in reversed(_registry.routes):  # Registering a class again replaces its functions.
            if each.priority is priority and each.accepts(cls):
                return each.codec
    # What is both an environment and a module, say, cannot be stored as a mere object.
    inherited = (_registry.by_base[base] for base in cls.__mro__ if base in _registry.by_base)
    return min(inherited, key=lambda each: each.tag == "object")


def codec_named(tag: str) -> Codec | None:
    if tag not in _registry.by_tag:
        load_plugin("python")
        if not load_plugin(package := package_of(tag)) and is_namesake(package):
            raise ImportError(f"another module named {package} hides that library")
    return _registry.by_tag.get(tag)


def reader_of(node: Tagged, packages: Mapping[str, Package]) -> Codec:
    """Return the codec that reads a node, or say what this program lacks for it."""
    try:
        found = codec_named(node.tag)
    except ImportError as error:
        raise lacks_package(package_of(node.tag), error, node, packages) from error
    if found is None:
        raise node.record.too_new(node.tag)
    return found


def lacks_package(
    package: str, error: ImportError, node: Tagged, packages: Mapping[str, Package]
) -> RebuildError:
    saved = packages.get(package)
    needed = f"{saved.distribution} (it was saved with {saved.version})" if saved else package
    return RebuildError(
        f"Cannot load {node.record.path}: {error}.", file=node.record, remedy=f"Install {needed}."
    )


def readers() -> Mapping[str, Codec]:
    """Return the codec of each tag, for the plugins that are loaded."""
    return _registry.by_tag
