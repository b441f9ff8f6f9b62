"""`Recordable`: objects with `save(dir)` and `load(dir)`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from recordable import settings
from recordable.api import opening
from recordable.api.loading import rebuild
from recordable.api.opening import Opened
from recordable.api.saving import Content, save_content
from recordable.checkpoint.reader import location_of
from recordable.checkpoint.records import class_folder
from recordable.engine import joining
from recordable.engine.joining import Arguments, Method
from recordable.errors import MismatchError, RebuildError
from recordable.names import full_classname, module_name, package_of
from recordable.settings import Where, options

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
    def use(opened: Opened) -> Any:
        check_class(opened, lambda stored: issubclass(stored, cls), cls.__name__)
        return rebuild(opened)

    package = package_of(module_name(cls))
    with options(trusted=() if package == "recordable" else package, aliases={full_classname(cls): cls}):
        prefer = None if cls is Recordable else cls
        return opening.read(location_of(where), use, prefer=prefer, unchecked=settings.current().mmap)


def check_class(opened: Opened, fits: Callable[[type], bool], wanted: str) -> None:
    """Refuse a root of the wrong kind before building anything."""
    name = opened.root.get("class") if isinstance(opened.root, dict) and "$" in opened.root else None
    opened.source.importer.scripts.update(filter(None, [name and opened.root["$in"].script]))
    if name is None or not fits(opened.source.importer.resolve_class(name)):
        raise MismatchError(
            f"{opened.source.records.files.describe(opened.path)} holds a {name or 'plain value'}, not a "
            f"{wanted}. Use `recordable.load`, or `aliases` if the class was renamed."
        )


@public
class Recordable:
    """Something that can be saved to a folder, and rebuilt from it.

    A subclass is stored by its attributes, unless it writes its own `save` and `load`. Those always
    get a real local directory. By convention they use its subfolder `full_classname(cls)`.
    """

    def save(self, output_dir: Where) -> bool:
        """Save this object as the checkpoint in a folder, with the promises of `recordable.save`."""
        save_content(Content(self, ignores_own_save=True), output_dir)
        return True

    @classmethod
    def load(cls, restore_dir: Where) -> Self:
        """Rebuild an instance from a folder, as `recordable.load` does."""

        def use(opened: Opened) -> Any:
            if not opened.is_older:
                return rebuild(opened)
            files = opened.source.records.files
            return cls._load_older(Path(files.roots[-1], class_folder(opened.path)))

        loaded: Self = opening.read(location_of(restore_dir), use, prefer=cls)
        return loaded

    @classmethod
    def _load_older(cls, folder: Path) -> Self:
        """Read a class folder that holds no record of ours."""
        raise RebuildError(f"{full_classname(cls)} wrote {folder} itself, so it needs a `load` of its own.")

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _wrap_methods(cls, is_builtin=False)


def _wrap_methods(cls: Any, *, is_builtin: bool) -> None:
    if joining.written_method(cls, "save") is None:
        cls.save = _wrap(Method(cls.save, is_builtin), "save", _save)
    if joining.written_method(cls, "load") is None:
        load = inspect.getattr_static(cls, "load")
        function = load.__func__ if isinstance(load, classmethod) else _ignoring_class(cls.load)
        cls.load = classmethod(_wrap(Method(function, is_builtin), "load", _load))


def _ignoring_class(static: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cls, restore_dir, *positional, **keywords: static(restore_dir, *positional, **keywords)


_wrap_methods(Recordable, is_builtin=True)
