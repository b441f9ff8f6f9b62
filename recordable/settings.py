"""The keywords of a call, resolved once against the `options` blocks around it."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from recordable.paths import PathSpec, Selector

if TYPE_CHECKING:
    import torch

Where: TypeAlias = str | os.PathLike[str]
Device: TypeAlias = "str | int | torch.device"
Aliases: TypeAlias = Mapping[str, Any]
Provided: TypeAlias = Mapping[Any, object]
"""By `PathSpec`. With that as its type of key, a checker would refuse a `dict[str, ...]`."""
BinaryFile: TypeAlias = IO[bytes] | io.BufferedIOBase | io.RawIOBase


@dataclasses.dataclass(frozen=True)
class Options:
    trusted: tuple[str, ...] = ()
    aliases: Aliases = dataclasses.field(default_factory=dict)
    provide: Mapping[PathSpec, object] = dataclasses.field(default_factory=dict)
    allow_pickle: bool = False
    allow_code: bool = False
    device: Device | None = None
    mmap: bool = False
    metadata: Mapping[str, object] | None = None
    replace: bool = False
    pickle_fallback: bool = False
    nested_pickle_fallback: bool = False
    """For a save into the folder that a user's own `save` was given, which is part of the save around it."""
    code: bool | None = None
    """If None, only the code that came from a checkpoint is stored again."""
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    progress: bool = True


_DEFAULTS = Options()
_SWITCHES = ("allow_pickle", "allow_code", "mmap", "replace", "pickle_fallback", "code", "progress")
_enclosing: ContextVar[Options] = ContextVar("options", default=_DEFAULTS)


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool | None):  # The string "false" must not switch it on.
            raise TypeError(f"`{name}` is True or False, not {value!r}.")


@contextmanager
def options(
    *,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    provide: Provided | None = None,
    allow_pickle: bool | None = None,
    allow_code: bool | None = None,
    device: Device | None = None,
    mmap: bool | None = None,
    metadata: Mapping[str, object] | None = None,
    replace: bool | None = None,
    pickle_fallback: bool | None = None,
    code: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Iterator[None]:
    """Set keywords for every call inside the block, `Class.load`, `obj.save` and those of a `Run` included.

    `trusted`, `aliases` and `provide` add to those of enclosing blocks. For the rest the innermost value wins,
    and a call's own keyword wins over all. A thread that you start does not inherit them.

    Args:
        trusted: Packages or full names that may be imported, besides your own code and the default allowlist.
        aliases: New names, or the classes themselves, for stored names.
        provide: Values, by path, for the gaps: what was left out when saving, such as a lambda.
        allow_pickle: Load pickled parts, which can run any code.
        allow_code: Run the source that was stored with `code=True`, in place of this program's. It can do anything.
        device: Put every tensor on this device, rather than where it was saved.
        mmap: Map local tensors copy-on-write instead of reading them. This skips their checksums.
        metadata: JSON values that `inspect` returns without loading anything.
        replace: Allow overwriting a checkpoint whose root has another class, and drop its entries in silence.
        pickle_fallback: Store with cloudpickle the values that cannot be stored otherwise.
        code: Also store the source of your own modules that the classes need, and a requirements.txt.
        storage_options: Passed to the fsspec file system of a URL.
        progress: If false, hide the progress bar.

    Returns:
        A context manager.

    Raises:
        TypeError: A value is of the wrong type, such as the string "false" for a switch.

    Example:
        >>> with recordable.options(metadata={"commit": "4f2a"}):
        ...     recordable.Run("run").save(1, {"weight": torch.ones(2)})
        >>> recordable.inspect("run").metadata
        {'commit': '4f2a'}
    """
    resolved = resolve(
        trusted=trusted,
        aliases=aliases,
        provide=provide,
        allow_pickle=allow_pickle,
        allow_code=allow_code,
        device=device,
        mmap=mmap,
        metadata=metadata,
        replace=replace,
        pickle_fallback=pickle_fallback,
        code=code,
        storage_options=storage_options,
        progress=progress,
    )
    with passed_on(resolved):
        yield


def resolve(*, trusted: Iterable[str] = (), **keywords: Any) -> Options:
    """Check a call's keywords, and lay them over those of the enclosing blocks. None means not given."""
    given = {name: value for name, value in keywords.items() if value is not None}
    aliases, provide, outer = given.get("aliases", {}), given.get("provide", {}), _enclosing.get()
    names = (trusted,) if isinstance(trusted, str) or not isinstance(trusted, Iterable) else tuple(trusted)
    if not all(isinstance(name, str) for name in (*names, *aliases)):
        raise TypeError("`trusted` and the keys of `aliases` are dotted names, such as 'package.Class'.")
    if not all(isinstance(new, str | ModuleType) or callable(new) for new in aliases.values()):
        raise TypeError("The values of `aliases` are dotted names, classes, functions or modules.")
    check_switches(**{name: given.get(name) for name in _SWITCHES})
    for spec in provide:
        Selector.parse(spec)
    if "pickle_fallback" in given:
        given["nested_pickle_fallback"] = given["pickle_fallback"]
    added: dict[str, Any] = {
        "trusted": (*outer.trusted, *names),
        "aliases": {**outer.aliases, **aliases},
        "provide": {**outer.provide, **provide},
    }
    return dataclasses.replace(outer, **(given | added))


@contextmanager
def passed_on(resolved: Options) -> Iterator[Options]:
    """Make these the options of every call inside the block.

    A load does this for the user's code that it runs, so that its trust rules and its device hold for the
    loads which that code makes. A save never does: `replace=True` for one folder is none for another.
    """
    token = _enclosing.set(resolved)
    try:
        yield resolved
    finally:
        _enclosing.reset(token)
