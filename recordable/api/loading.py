"""`load` and `loads`: rebuild objects from a checkpoint alone."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from recordable import settings
from recordable.api import opening
from recordable.api.opening import Opened
from recordable.api.selecting import narrow_loaded, narrowed, node_at
from recordable.checkpoint.access import location_of, storage_errors
from recordable.checkpoint.records import tag_of
from recordable.checkpoint.stream import open_stream
from recordable.engine.decoder import Decoder, descend
from recordable.engine.drafts import is_mapping
from recordable.errors import NotFoundError
from recordable.paths import PathSpec, Selector
from recordable.settings import Aliases, Device, Where, options


def rebuild(opened: Opened, at: PathSpec | None = None, only: Iterable[PathSpec] | None = None) -> Any:
    chosen, selector = settings.current(), Selector.parse(() if at is None else at)
    selectors = None if only is None else Selector.parse_all(only)
    source = dataclasses.replace(opened.source, at=selector.parts)
    node, depth = node_at(opened.root, selector, source)
    is_closed = depth < len(selector.parts) or (tag_of(node) is not None and not is_mapping(node))
    if selectors is not None and (not is_closed or "modules" in node):
        node, selectors = narrowed(node, selectors, source), None
    (obj,) = Decoder(source, device=chosen.device, mapped=chosen.mmap).load([node])
    if at is None and only is None:
        opened.check_the_rest()
    obj = descend(obj, selector, depth)
    return obj if selectors is None else narrow_loaded(obj, selectors)


def _check_provided(opened: Opened, provide: Iterable[PathSpec] | None, at: PathSpec | None) -> None:
    if opened.manifest is None:
        return
    for spec in provide or ():
        parts, start = Selector.parse(spec).parts, Selector.parse(at or ()).parts
        places = tuple("".join(f"{part}/" for part in path) for path in (parts, (*start, *parts)))
        if not any(f"{gap}/".startswith(places) for gap in opened.manifest.gaps):
            gaps = ", ".join(opened.manifest.gaps) or "none"
            raise NotFoundError(
                f"provide={{{spec!r}: ...}} matches no gap. The checkpoint's gaps are: {gaps}."
            )


def load(
    where: Where,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    device: Device | None = None,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    provide: Mapping[PathSpec, object] | None = None,
    allow_pickle: bool | None = None,
    mmap: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Rebuild what is stored in a folder, or in the latest step of a run, with no model-building code.

    Args:
        at: Return just this part, such as `"model/encoder"`.
        only: Return the mapping with just these entries.
        device: Put every tensor here, rather than where it was saved.
        trusted: Packages or full names that may be imported, besides your own code and the vetted list.
        aliases: New names, or the classes themselves, for stored names.
        provide: Values for the gaps, by path.
        allow_pickle: Allow pickled parts, which can run any code.
        mmap: Map local tensors copy-on-write instead of reading them. This skips their checksums.
        storage_options: Passed to the fsspec file system of a URL.
    """
    only = only if only is None or isinstance(only, str) else list(only)

    def use(opened: Opened) -> Any:
        _check_provided(opened, provide, at)
        return rebuild(opened, at, only)

    with options(
        device=device,
        trusted=trusted,
        aliases=aliases,
        provide=provide,
        allow_pickle=allow_pickle,
        mmap=mmap,
        storage_options=storage_options,
    ):
        return opening.read(location_of(where), use, unchecked=settings.current().mmap)


def loads(
    data_or_file: bytes | bytearray | memoryview | BinaryIO,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    device: Device | None = None,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    provide: Mapping[PathSpec, object] | None = None,
    allow_pickle: bool | None = None,
) -> Any:
    """Rebuild what `dump` or `dumps` wrote. The keywords are those of `load`."""
    file = (
        io.BytesIO(data_or_file) if isinstance(data_or_file, bytes | bytearray | memoryview) else data_or_file
    )
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError("`loads` takes bytes or a file opened with 'rb'. To read a folder, use `load`.")
    with (
        options(device=device, trusted=trusted, aliases=aliases, provide=provide, allow_pickle=allow_pickle),
        storage_errors("read the stream"),
        open_stream(file) as checkpoint,
    ):
        opened = opening.open_checkpoint(checkpoint)
        _check_provided(opened, provide, at)
        with opened.source.parsing(opened.path):
            return rebuild(opened, at, only)
