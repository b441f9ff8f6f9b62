"""Objects with their own `save` and `load`, which get a real local folder."""

from __future__ import annotations

import errno
import inspect
import operator
import os
import weakref
from pathlib import Path
from typing import Any

from recordable.checkpoint import folders
from recordable.checkpoint.files import Files
from recordable.codecs.python.adoption import adopt
from recordable.codecs.python.state import attributes_of
from recordable.codecs.python.stateful import can_load_state
from recordable.codecs.python.twins import whole_twin
from recordable.engine import nested_calls
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.plan import Assemble, AsStored, LoadState, Update, Value, discard, load_state_dict
from recordable.engine.registry import Priority, add, codec_by_type
from recordable.errors import RebuildError, StorageError, UnsupportedError
from recordable.format import layout
from recordable.format.manifest import FileInfo
from recordable.format.nodes import has_kind
from recordable.format.records import Node, Tagged
from recordable.format.tags import Kind
from recordable.names import full_classname
from recordable.paths import TreePath, show
from recordable.settings import passed_on, resolve
from recordable.trust.importer import Importer, trusting
from stores import locate

_UNRELATED: weakref.WeakSet[type] = weakref.WeakSet()
"""Classes whose `save` is no part of our protocol. It is not called again, since it may be slow."""


def saves_itself(cls: type) -> bool:
    if nested_calls.inherits_recordable(cls):
        methods = (nested_calls.written_method(cls, name) for name in ("save", "load"))
        return not all(method and method.is_builtin for method in methods)
    # Modules, and the models of other libraries, often have unrelated methods of these names.
    return has_save_and_load(cls) and codec_by_type(cls).tag in ("object", "collection", "numpy.derived")


def has_save_and_load(cls: type) -> bool:
    """Whether a class meets the protocol, by inheritance or by its form."""
    if nested_calls.inherits_recordable(cls):
        return True
    save, load = getattr(cls, "save", None), inspect.getattr_static(cls, "load", None)
    return isinstance(load, classmethod) and can_take(save, 2) and can_take(load.__func__, 2)


def can_take(function: Any, count: int) -> bool:
    """Whether it can be called with just so many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It is written in C, and does not tell.
        return True
    return True


class CustomSaveCodec(Codec):
    tag = "own"

    def folder(self, obj: Any) -> Folder:
        return Folder.ALWAYS

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        name, given = full_classname(type(obj)), encoder.context.scratch() / "output"
        if type(obj) in _UNRELATED or not _saved_into(obj, given, encoder):
            _UNRELATED.add(type(obj))
            encoder.delegate(codec_by_type(type(obj)), obj, node)
            return
        node["class"] = encoder.name(type(obj))
        is_conventional = list(given.iterdir()) == [given / name] and (given / name).is_dir()
        node["given"] = "parent" if is_conventional else "folder"
        encoder.attach_folder(given / name if is_conventional else given)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls = _class_to_call(node["class"], decoder.importer)
        files, stored = decoder.context.checkpoint.files, layout.class_folder(node.record.path)
        method = nested_calls.written_method(cls, "load")
        appends_name = node.get("given") == "parent" and not (method and method.is_builtin)
        name = full_classname(cls) if appends_name else stored.rpartition("/")[2]
        folder = folders.local_folder(files, stored, name)
        handed = _as_handed(files, stored, folder)
        context = nested_calls.OuterLoad(folder.parent, name, handed, decoder.context)
        with trusting(cls), nested_calls.holding(nested_calls.loading, context):
            return nested_calls.call(cls, "load", folder.parent if node.get("given") == "parent" else folder)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not has_kind(node, Kind.CUSTOM_SAVE):  # It had no `save` of its own when it was stored.
            return codec_by_type(type(live)).match(live, node, path, matcher)
        if (inner := _saved_by_super(type(live), node)) is not None:
            matcher.redirect(node, inner)
            matcher.pair(live, node, path)
            return codec_by_type(type(live)).match(live, inner, path, matcher)
        # The records that its `load` will open have their classes in there.
        matcher.supply(live, deeply=True)
        if not can_load_state(live):
            return _match_twin(live, node, path, matcher)
        matcher.pair(live, node, path)
        (twin,) = matcher.load(node)
        if not can_load_state(twin):
            return matcher.wrong_kind(live, node, path)
        for name, loaded in attributes_of(twin).items():
            if matcher.selects(place := (*path, name)):
                matcher.expect(live, loaded, place)
        state = Assemble(operator.methodcaller("state_dict"), (AsStored(node),))
        return matcher.add(LoadState(path, live, load_state_dict, (state,)))

    def live_part(self, live: Any, name: str) -> Any:
        return codec_by_type(type(live)).live_part(live, name)


def _match_twin(live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> Value:
    """The live object takes on the state of the one that its `load` returns, or else gives way to that."""
    if matcher.counterpart(node) is None and matcher.means(node["class"], type(live)):
        twin, is_whole = whole_twin(live, node, matcher)
        if is_whole and adopt(live, twin, path, matcher):
            matcher.pair(live, node, path)
            return matcher.add(Update(path, live, discard, (AsStored(node),)))
        matcher.stand_in(twin, node)
    return matcher.replace(live, node, path)


def _saved_into(obj: object, given: Path, encoder: Encoder) -> bool:
    """Call an object's `save`. Return False if that turns out to be an unrelated method of the same name."""
    given.mkdir()
    subject = f"The `save` of {full_classname(type(obj))}, at {show(encoder.path)},"
    outer = nested_calls.OuterSave(given, encoder.context, tuple(encoder.path))
    options = resolve(nested_pickle_fallback=encoder.context.options.pickle_fallback)
    is_duck = not nested_calls.inherits_recordable(type(obj))
    try:
        with nested_calls.holding(nested_calls.saving, outer), passed_on(options):
            if nested_calls.call(obj, "save", given) is False:
                raise StorageError(f"{subject} returned False, so nothing was saved.")
    except Exception as error:
        if not _wants_a_file_name(error, given):
            raise
        if is_duck:
            return False
        if not isinstance(error, IsADirectoryError):
            raise
        raise UnsupportedError(
            f"{subject} takes its directory for a file.",
            remedy="Write inside it, or store the class through `recordable.register`, which leaves its `save` "
            "alone.",
        ) from error
    beside = [path.name for path in given.parent.iterdir() if path != given]
    if (beside or not given.is_dir()) and not is_duck:
        fault = f"wrote {beside[0]} beside its directory" if beside else "removed its directory"
        raise UnsupportedError(f"{subject} {fault}.", remedy="Write inside it.")
    return given.is_dir() and not beside


def _wants_a_file_name(error: Exception, given: Path) -> bool:
    """It opened the folder as a file, which torch reports in words alone, or took the path for a string."""
    if isinstance(error, IsADirectoryError):
        return str(error.filename) == str(given)
    if isinstance(error, TypeError | AttributeError):
        return f"'{type(given).__name__}'" in str(error)
    words = os.strerror(errno.EISDIR), f"File {given} cannot be opened"  # The second is an older torch's.
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


def _class_to_call(stored: str, importer: Importer) -> Any:
    cls = importer.resolve_class(stored)
    if not has_save_and_load(cls):
        raise RebuildError(
            f"{stored} saved itself, but has no `save` and classmethod `load` now.",
            remedy=f"Bring them back, or pass aliases={{{stored!r}: AClassThatReadsItsFiles}}.",
        )
    # The allowlist vouches for rebuilding a class from its state. Its `load` may well unpickle.
    name = importer.renamed(stored)
    is_allowed = importer.is_supplied(stored) or nested_calls.inherits_recordable(cls)
    if not (is_allowed or importer.is_trusted(name)):
        raise importer.refusal([name])
    return cls


def _saved_by_super(cls: type, node: Tagged) -> Tagged | None:
    """With no `load` of its own, a class is all in the record that `super().save` wrote, if there is one."""
    method, records = nested_calls.written_method(cls, "load"), node.record.records
    path = f"{layout.class_folder(node.record.path)}/{layout.RECORD}"
    if not (node["given"] == "parent" and method and method.is_builtin and path in records):
        return None
    return root if isinstance(root := records[path].root, Tagged) else None


def _as_handed(files: Files, stored: str, folder: Path) -> Files:
    def renamed(path: str) -> str:
        return folder.name + path.removeprefix(stored)

    below = {path: info for path, info in files.listing.items() if path.startswith(f"{stored}/")}
    listing = {renamed(path): FileInfo(info.size, None) for path, info in below.items()}
    empty = [renamed(path) for path in files.empty_folders if f"{path}/".startswith(f"{stored}/")]
    base = locate(folder.parent)
    return Files(base.store, [base.path], listing, empty)


add(CustomSaveCodec(), when=saves_itself, priority=Priority.CUSTOM_SAVE)
