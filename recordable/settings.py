"""The keywords that `options` sets for every call inside it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from recordable.paths import PathSpec

if TYPE_CHECKING:
    import torch

Where: TypeAlias = str | os.PathLike[str]
Device: TypeAlias = "str | int | torch.device"
Aliases: TypeAlias = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    trusted: tuple[str, ...] = ()
    aliases: Aliases = dataclasses.field(default_factory=dict)
    provide: Mapping[PathSpec, object] = dataclasses.field(default_factory=dict)
    allow_pickle: bool = False
    device: Device | None = None
    mmap: bool = False
    metadata: Mapping[str, object] | None = None
    replace: bool = False
    pickle_fallback: bool = False
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    progress: bool = True


_settings: ContextVar[Settings | None] = ContextVar("settings", default=None)


def current() -> Settings:
    return _settings.get() or Settings()


@contextmanager
def options(
    *,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    provide: Mapping[PathSpec, object] | None = None,
    allow_pickle: bool | None = None,
    device: Device | None = None,
    mmap: bool | None = None,
    metadata: Mapping[str, object] | None = None,
    replace: bool | None = None,
    pickle_fallback: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Iterator[None]:
    """Set keywords for every call inside the block, `Class.load` and `obj.save` included.

    `trusted`, `aliases` and `provide` add to those of enclosing blocks. For the rest the innermost
    value wins, and a call's own keyword wins over all.
    """
    outer = current()
    names = (trusted,) if isinstance(trusted, str) else tuple(trusted)
    if not all(isinstance(name, str) for name in (*names, *(aliases or ()))):
        raise TypeError("`trusted` and the keys of `aliases` are dotted names, such as 'package.Class'.")
    given: dict[str, Any] = {
        "trusted": outer.trusted + names,
        "aliases": {**outer.aliases, **(aliases or {})},
        "provide": {**outer.provide, **(provide or {})},
        "allow_pickle": allow_pickle,
        "device": device,
        "mmap": mmap,
        "metadata": metadata,
        "replace": replace,
        "pickle_fallback": pickle_fallback,
        "storage_options": storage_options,
        "progress": progress,
    }
    token = _settings.set(dataclasses.replace(outer, **{k: v for k, v in given.items() if v is not None}))
    try:
        yield
    finally:
        _settings.reset(token)
