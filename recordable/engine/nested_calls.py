"""Which user-written `save` or `load` is running, so that calls from inside it can join it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from recordable.checkpoint.files import Files
from recordable.engine.collector import collected
from recordable.engine.context import LoadContext, SaveContext
from recordable.engine.global_rng import draws_undone, generators_preserved
from recordable.errors import mark_as_users

T = TypeVar("T")


@dataclass(frozen=True)
class OuterSave:
    folder: Path
    context: SaveContext
    place: tuple[Any, ...]


@dataclass(frozen=True)
class OuterLoad:
    base: Path
    """The folder that holds the class folder."""
    name: str
    files: Files
    """What the class folder holds, named from `base`. It has been checked already."""
    context: LoadContext


@dataclass(frozen=True)
class Arguments:
    """What a caller passed to a user's own method, besides the folder."""

    receiver: object
    positional: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    def are_for(self, receiver: object) -> bool:
        """What `Base.load` was given goes to the `load` of the subclass that the folder holds."""
        if isinstance(receiver, type) and isinstance(self.receiver, type):
            return issubclass(receiver, self.receiver)
        return receiver is self.receiver


saving: ContextVar[OuterSave | None] = ContextVar("saving", default=None)
loading: ContextVar[OuterLoad | None] = ContextVar("loading", default=None)
arguments: ContextVar[Arguments | None] = ContextVar("arguments", default=None)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclass(frozen=True)
class Method:
    """A `save` or `load` as it was written. `Recordable` hangs one on each wrapper, as `_method`."""

    function: Callable[..., Any]
    is_builtin: bool = False


def written_method(cls: type, name: str) -> Method | None:
    found = inspect.getattr_static(cls, name, None)
    method = getattr(getattr(found, "__func__", found), "_method", None)
    return method if isinstance(method, Method) else None


def inherits_recordable(cls: type) -> bool:
    return hasattr(cls, "save") and written_method(cls, "save") is not None


def call(receiver: Any, name: str, folder: Path) -> Any:
    """Call the `save` of an object, or the `load` of a class, as it was written."""
    given = arguments.get()
    given = given if given and given.are_for(receiver) else Arguments(receiver)
    method = written_method(receiver if isinstance(receiver, type) else type(receiver), name)
    with collected(), holding(arguments, None), draws_undone() if name == "load" else generators_preserved():
        try:
            if method is None:
                return getattr(receiver, name)(folder)
            return method.function(receiver, folder, *given.positional, **given.keywords)
        except Exception as error:
            mark_as_users(error)
            raise
