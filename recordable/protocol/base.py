"""`Recordable`: objects with `save(dir)` and `load(dir)`."""

from __future__ import annotations

import functools
import inspect
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Self, TypeAlias, TypeVar, cast

from recordable.api.load import rebuild
from recordable.api.open import context_for, read, sole_root
from recordable.api.save import save_content
from recordable.checkpoint import folders
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.where import locate
from recordable.engine import nested_calls
from recordable.engine.context import LoadContext
from recordable.engine.encode import Content
from recordable.engine.nested_calls import Arguments, Method
from recordable.errors import MismatchError, RebuildError, UntrustedError
from recordable.format import layout
from recordable.format.nodes import has_kind
from recordable.format.records import Tagged
from recordable.format.scan import scan
from recordable.format.tags import Kind
from recordable.names import full_classname
from recordable.settings import Where, options, resolve
from recordable.tracebacks import short_traceback
from recordable.trust.importer import trusting
from stores import Location

T = TypeVar("T", bound=type)
S = TypeVar("S")
R = TypeVar("R")
StorageOptions: TypeAlias = Mapping[str, Any] | None


def public(cls: T) -> T:
    """Store a class under its public name, so that the library's layout is no part of the format."""
    cls.__module__ = "recordable"
    return cls


def _wrap(method: Method, name: str, through_library: Callable[..., Any]) -> Callable[..., Any]:
    """Send calls from outside through the library, which gives the method a local folder and commits it."""
    parameters = list(inspect.signature(method.function).parameters.values())
    folder_keyword = parameters[1].name if len(parameters) > 1 else ""
    takes_options = not method.is_builtin and any(each.name == "storage_options" for each in parameters)

    @short_traceback
    @functools.wraps(method.function)
    def wrapper(receiver: Any, *positional: Any, **keywords: Any) -> Any:
        cls = receiver if name == "load" else type(receiver)
        running = (nested_calls.loading if name == "load" else nested_calls.saving).get()
        if running and nested_calls.written_method(cls, name) is not method:  # Reached through `super()`.
            return method.function(receiver, *positional, **keywords)
        if not positional and folder_keyword not in keywords:
            raise TypeError(f"{cls.__name__}.{name}() needs the folder.")
        where = positional[0] if positional else keywords.pop(folder_keyword)
        storage_options = (keywords.get if takes_options else keywords.pop)("storage_options", None)
        if method.is_builtin and (positional[1:] or keywords):
            raise TypeError(
                f"{cls.__name__}.{name}() takes only the folder and `storage_options`. For other keywords, call it "
                "inside `with recordable.options(...):`."
            )
        given = Arguments(receiver, positional[1:], keywords)
        with nested_calls.holding(nested_calls.arguments, given):
            return through_library(receiver, where, storage_options)

    wrapper._method = method  # type: ignore[attr-defined]
    return wrapper


def _save(obj: object, where: Where, storage_options: StorageOptions) -> bool:
    save_content(Content(obj), where, storage_options=storage_options)
    return True


def _load(cls: type, where: Where, storage_options: StorageOptions) -> Any:
    with trusting(cls), options(storage_options=storage_options):
        return load_checked(
            where, lambda stored: issubclass(stored, cls), cls.__name__, None if cls is Recordable else cls
        )


def read_record(
    where: Where | Location, use: Callable[[LoadContext], Any], prefer: type | None = None
) -> Any:
    """Call `use` on the record in a folder, under the options of the enclosing blocks."""
    chosen = resolve()

    def use_root(checkpoint: Checkpoint) -> Any:
        return use(sole_root(context_for(checkpoint, chosen), prefer))

    return read(locate(where, chosen.storage_options), use_root, unchecked=chosen.mmap, any_folder=True)


def load_checked(where: Where, fits: Callable[[type], bool], kind: str, prefer: type | None = None) -> Any:
    """Load the record in a folder. One whose class does not fit is refused before anything is built."""

    def use(context: LoadContext) -> Any:
        checkpoint = context.checkpoint
        stored, record = _root_class(context), checkpoint.files.describe(checkpoint.root_path)
        if stored is None or not fits(stored):
            raise MismatchError(
                f"{record} holds a {full_classname(stored) if stored else 'plain value'}, not a {kind}.",
                file=record,
                remedy="Use `recordable.load`, or `aliases` if the class was renamed.",
            )
        given = nested_calls.arguments.get()
        if given and (given.positional or given.keywords) and not has_kind(checkpoint.root, Kind.CUSTOM_SAVE):
            raise MismatchError(
                f"{record} was saved before its class had a `load` of its own, so nothing would get "
                "these arguments.",
                file=record,
                remedy="Load it without them, and save it anew.",
            )
        return rebuild(context)

    return read_record(where, use, prefer)


def _root_class(context: LoadContext) -> Any:
    root, importer = context.checkpoint.root, context.importer
    if not (isinstance(root, Tagged) and root.class_name):
        return None
    importer.scripts.update(filter(None, [root.record.script]))
    try:
        return importer.resolve_class(root.class_name)
    except UntrustedError:
        importer.check(scan([root]).names)  # One error lists them all.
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
    if nested_calls.written_method(cls, "save") is None:
        cls.save = _wrap(Method(cls.save, is_builtin), "save", _save)
    if nested_calls.written_method(cls, "load") is None:
        load = inspect.getattr_static(cls, "load")
        function = load.__func__ if isinstance(load, classmethod) else _ignoring_class(cls.load)
        cls.load = classmethod(_wrap(Method(function, is_builtin), "load", _load))


def _ignoring_class(static: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cls, restore_dir, *positional, **keywords: static(restore_dir, *positional, **keywords)


def _open_ended(method: Callable[[S, Any], R]) -> Callable[Concatenate[S, ...], R]:
    """For type checkers: an override may take just a `Path`, and a call may add `storage_options`."""
    return cast(Callable[..., R], method)


@public
@_checkable
class Recordable(_Base):
    """Something that can be saved to a folder, and rebuilt from it.

    A subclass is stored by its attributes, unless it writes its own `save` and `load`. Those always get a real
    local directory, also for a cloud URL. By convention they use its subfolder `full_classname(cls)`.

    Example:
        >>> class Vocabulary(recordable.Recordable):
        ...     def __init__(self, words):
        ...         self.words = words
        ...
        ...     def save(self, output_dir):
        ...         (output_dir / "words.txt").write_text(" ".join(self.words))
        ...         return True
        ...
        ...     @classmethod
        ...     def load(cls, restore_dir):
        ...         return cls((restore_dir / "words.txt").read_text().split())
        >>> Vocabulary(["the", "cat"]).save("exp")
        True
        >>> Vocabulary.load("exp").words
        ['the', 'cat']
    """

    @_open_ended
    def save(self, output_dir: Path | str) -> bool:
        """Save this object as the checkpoint in a folder, with the promises of `recordable.save`.

        Args:
            output_dir: A local path or an fsspec URL. `storage_options=` may follow it.

        Returns:
            True. A failure raises.

        Raises:
            UnsupportedError: A value cannot be stored.
            MismatchError: The folder holds a checkpoint of another class.
            StorageError: The disk or the service failed.

        Example:
            >>> recordable.DictRecordable({"epoch": 3}).save("exp")
            True
        """
        save_content(Content(self, ignores_custom_save=True), output_dir)
        return True

    @classmethod
    @_open_ended
    def load(cls, restore_dir: Path | str) -> Self:
        """Rebuild an instance from a folder, as `recordable.load` does.

        Args:
            restore_dir: A local path or an fsspec URL. `storage_options=` may follow it.

        Returns:
            An instance of this class, or of the subclass that was saved.

        Raises:
            MismatchError: The folder holds an object of another class.
            NotFoundError: The folder holds no checkpoint.
            CorruptError: A file is missing or damaged.

        Example:
            >>> recordable.save(recordable.DictRecordable({"epoch": 3}), "exp")
            >>> recordable.DictRecordable.load("exp")
            {'epoch': 3}
        """

        def use(context: LoadContext) -> Any:
            return _load_legacy(cls, context.checkpoint) if context.checkpoint.is_legacy else rebuild(context)

        loaded: Self = read_record(restore_dir, use, prefer=cls)
        return loaded


def _load_legacy(cls: Any, checkpoint: Checkpoint) -> Any:
    """Read a class folder that holds no record of ours, if the class knows what older programs put there."""
    files, folder = checkpoint.files, layout.class_folder(checkpoint.root_path)
    if not hasattr(cls, "_load_legacy"):
        raise RebuildError(
            f"{full_classname(cls)} wrote {files.describe(folder)} itself.",
            file=files.describe(folder),
            remedy="Give the class a `load` method that reads those files.",
        )
    return cls._load_legacy(folders.local_folder(files, folder, posixpath.basename(folder)))
