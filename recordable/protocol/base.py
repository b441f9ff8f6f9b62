"""`Recordable`: objects with `save(dir)` and `load(dir)`."""

from __future__ import annotations

import functools
import inspect
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from recordable import settings
from recordable.api import opening
from recordable.api.loading import rebuild
from recordable.api.opening import Opened
from recordable.api.saving import Content, save_content
from recordable.checkpoint import folders
from recordable.checkpoint.access import location_of
from recordable.checkpoint.records import class_folder, tag_of
from recordable.codecs.python.own import is_own
from recordable.engine import joining
from recordable.engine.joining import Arguments, Method
from recordable.errors import MismatchError, RebuildError, UntrustedError
from recordable.names import full_classname
from recordable.settings import Where, options
from recordable.trust.importer import trusting

T = TypeVar("T", bound=type)


def public(cls: T) -> T:
    """Store a class under its public name, so that the library's layout is no part of the format."""
    cls.__module__ = "recordable"
    return cls


def _wrap(method: Method, name: str, through_library: Callable[[Any, Where], Any]) -> Callable[..., Any]:
    """Send calls from outside through the library, which gives the method a local folder and commits it."""
    parameters = list(inspect.signature(method.function).parameters.values())
    folder_keyword = parameters[1].name if len(parameters) > 1 else ""
    takes_options = not method.is_builtin and any(each.name == "storage_options" for each in parameters)

    @functools.wraps(method.function)
    def wrapper(receiver: Any, *positional: Any, **keywords: Any) -> Any:
        cls = receiver if name == "load" else type(receiver)
        running = (joining.loading if name == "load" else joining.saving).get()
        if running and joining.written_method(cls, name) is not method:  # Reached through `super()`.
            return method.function(receiver, *positional, **keywords)
        if not positional and folder_keyword not in keywords:
            raise TypeError(f"{cls.__name__}.{name}() needs the folder.")
        where = positional[0] if positional else keywords.pop(folder_keyword)
        storage_options = (keywords.get if takes_options else keywords.pop)("storage_options", None)
        if method.is_builtin and (positional[1:] or keywords):
            raise TypeError(f"{cls.__name__}.{name}() takes the folder alone. Set the rest with `options`.")
        given = Arguments(receiver, positional[1:], keywords)
        with options(storage_options=storage_options), joining.holding(joining.arguments, given):
            return through_library(receiver, where)

    wrapper._method = method  # type: ignore[attr-defined]
    return wrapper


def _save(obj: object, where: Where) -> bool:
    save_content(Content(obj), where)
    return True


def _load(cls: type, where: Where) -> Any:
    with trusting(cls):
        prefer = None if cls is Recordable else cls
        return load_checked(where, lambda stored: issubclass(stored, cls), cls.__name__, prefer)


def load_checked(where: Where, fits: Callable[[type], bool], kind: str, prefer: type | None = None) -> Any:
    """Load the record in a folder. One whose class does not fit is refused before anything is built."""

    def use(opened: Opened) -> Any:
        stored, record = _root_class(opened), opened.source.records.files.describe(opened.path)
        if stored is None or not fits(stored):
            raise MismatchError(
                f"{record} holds a {full_classname(stored) if stored else 'plain value'}, not a {kind}. "
                "Use `recordable.load`, or `aliases` if the class was renamed."
            )
        given = joining.arguments.get()
        if given and (given.positional or given.keywords) and not is_own(opened.root):
            raise MismatchError(
                f"{record} was saved before its class had a `load` of its own, so nothing would get these "
                "arguments. Load it without them, and save it anew."
            )
        return rebuild(opened)

    return opening.read(location_of(where), use, prefer=prefer, unchecked=settings.current().mmap)


def _root_class(opened: Opened) -> Any:
    root, source = opened.root, opened.source
    if tag_of(root) is None or not (name := root.get("class", root.get("type"))):
        return None
    source.importer.scripts.update(filter(None, [root["$in"].script]))
    try:
        return source.importer.resolve_class(name)
    except UntrustedError:
        source.importer.check(source.survey([root]).names)  # One error lists them all.
        raise


if TYPE_CHECKING:
    from typing import Protocol as _Base
    from typing import runtime_checkable as _checkable
else:
    # On Python 3.11 a real `Protocol` base swallows `super().__init__(state)` in `class D(Recordable, dict)`.
    class _Base:
        def __init_subclass__(cls, **keywords):
            super().__init_subclass__(**keywords)
            _wrap_methods(cls, is_builtin=cls.__bases__ == (_Base,))

    def _checkable(cls):
        return cls


def _wrap_methods(cls: Any, *, is_builtin: bool) -> None:
    if joining.written_method(cls, "save") is None:
        cls.save = _wrap(Method(cls.save, is_builtin), "save", _save)
    if joining.written_method(cls, "load") is None:
        load = inspect.getattr_static(cls, "load")
        function = load.__func__ if isinstance(load, classmethod) else _ignoring_class(cls.load)
        cls.load = classmethod(_wrap(Method(function, is_builtin), "load", _load))


def _ignoring_class(static: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cls, restore_dir, *positional, **keywords: static(restore_dir, *positional, **keywords)


@public
@_checkable
class Recordable(_Base):
    """Something that can be saved to a folder, and rebuilt from it.

    A subclass is stored by its attributes, unless it writes its own `save` and `load`. Those always
    get a real local directory. By convention they use its subfolder `full_classname(cls)`.
    """

    def save(self, output_dir: Path | str) -> bool:
        """Save this object as the checkpoint in a folder, with the promises of `recordable.save`."""
        save_content(Content(self, ignores_own_save=True), output_dir)
        return True

    @classmethod
    def load(cls, restore_dir: Path | str) -> Self:
        """Rebuild an instance from a folder, as `recordable.load` does."""

        def use(opened: Opened) -> Any:
            return _load_older(cls, opened) if opened.is_older else rebuild(opened)

        loaded: Self = opening.read(location_of(restore_dir), use, prefer=cls)
        return loaded


def _load_older(cls: Any, opened: Opened) -> Any:
    """Read a class folder that holds no record of ours, if the class knows what older programs put there."""
    files, folder = opened.source.records.files, class_folder(opened.path)
    if not hasattr(cls, "_load_older"):
        raise RebuildError(
            f"{full_classname(cls)} wrote {files.describe(folder)} itself, so it needs a `load` of its own."
        )
    return cls._load_older(folders.local_folder(files, folder, posixpath.basename(folder)))
