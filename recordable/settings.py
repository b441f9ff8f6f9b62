"""The keywords that `options` sets for every call inside it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from recordable.paths import PathSpec, Selector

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


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool | None):  # The string "false" must not switch it on.
            raise TypeError(f"`{name}` is True or False, not {value!r}.")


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
    names = (trusted,) if isinstance(trusted, str) or not isinstance(trusted, Iterable) else tuple(trusted)
    if not all(isinstance(name, str) for name in (*names, *(aliases or ()))):
        raise TypeError("`trusted` and the keys of `aliases` are dotted names, such as 'package.Class'.")
    if not all(isinstance(new, str | ModuleType) or callable(new) for new in (aliases or {}).values()):
        raise TypeError("The values of `aliases` are dotted names, classes, functions or modules.")
    switches = {
        "allow_pickle": allow_pickle,
        "mmap": mmap,
        "replace": replace,
        "pickle_fallback": pickle_fallback,
        "progress": progress,
    }
    check_switches(**switches)
    for spec in provide or ():
        Selector.parse(spec)
    given: dict[str, Any] = {
        "trusted": names,
        "aliases": aliases,
        "provide": provide,
        "device": device,
        "metadata": metadata,
        "storage_options": storage_options,
        **switches,
    }
    chosen = {name: value for name, value in given.items() if value is not None}
    token = _settings.set(_layered(current(), chosen))
    try:
        yield
    finally:
        _settings.reset(token)


def _layered(outer: Settings, given: Mapping[str, Any]) -> Settings:
    added = {
        "trusted": (*outer.trusted, *given.get("trusted", ())),
        "aliases": {**outer.aliases, **given.get("aliases", {})},
        "provide": {**outer.provide, **given.get("provide", {})},
    }
    return Settings(**{**vars(outer), **given, **added})
