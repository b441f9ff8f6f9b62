"""What stored names mean under the installed version."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from recordable.engine.context import LoadContext
from recordable.engine.upgrades import earlier_version
from recordable.errors import RebuildError, UntrustedError
from recordable.format.nodes import walk
from recordable.format.records import Node, Tagged
from recordable.format.tags import Role
from recordable.integrations.transformers import private
from recordable.names import module_name, package_of
from recordable.trust.importer import Importer


def spans_release_5(context: LoadContext) -> bool:
    """Whether release 4 saved the checkpoint, and a later one is installed."""
    return not private.IS_RELEASE_4 and (earlier_version("transformers", context) or (5,)) < (5,)


def class_of(node: Tagged, importer: Importer, base: type = object) -> Any:
    """Return the node's class if it can be imported and is a subclass of `base`. Otherwise return None."""
    try:
        return importer.resolve_class(node["class"], base) if "class" in node else None
    except (RebuildError, UntrustedError):
        return None


def is_librarys(cls: type | str) -> bool:
    return package_of(cls if isinstance(cls, str) else module_name(cls)) == "transformers"


def is_of_an_architecture(cls: type) -> bool:
    return module_name(cls).startswith("transformers.models.")


def library_base(cls: type) -> Any:
    """The class itself or, for a user's, its nearest base in transformers. Only that one's constructor is known."""
    return next(filter(is_librarys, cls.__mro__))


@functools.cache
def names_in(cls: type, but: str = "") -> frozenset[str]:
    """The attributes and globals that a class's own methods use."""
    methods = (
        getattr(each, "fget", getattr(each, "__func__", each))
        for name, each in vars(cls).items()
        if name != but
    )
    codes = (inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each))
    return frozenset(name for code in codes for name in _names_in_code(code))


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in_code(inner)


def lost_names(node: Node, importer: Importer) -> Iterator[str]:
    """Yield the classes and functions of transformers, in or below a node, that can no longer be loaded."""
    for each in walk(node):
        if each.role("class") is Role.IMPORT and is_lost(each.get("class", ""), importer):
            yield each["class"]


def is_lost(name: str, importer: Importer) -> bool:
    if not is_librarys(name):
        return False
    try:
        importer.resolve(name)
    except (RebuildError, UntrustedError):
        return True
    return False
