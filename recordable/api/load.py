"""`load` and `loads`: rebuild objects from a checkpoint alone."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from recordable.api.arguments import refuse_open_file
from recordable.api.open import context_for, read, reading, sole_root
from recordable.api.select import meanings, narrow_loaded, narrowed, sole_meaning
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.stream import open_stream
from recordable.checkpoint.where import locate
from recordable.engine.collector import uncollected
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.engine.live import descend
from recordable.errors import NotFoundError
from recordable.format import layout
from recordable.format.holders import Holders, Mixture
from recordable.format.nodes import container_base, has_field
from recordable.format.records import Tagged
from recordable.logs import listed, warn
from recordable.paths import PathSpec, Selector, show
from recordable.settings import (
    Aliases,
    BinaryFile,
    Device,
    Options,
    Provided,
    Where,
    check_switches,
    passed_on,
    resolve,
)
from recordable.tracebacks import short_traceback


def rebuild(context: LoadContext, at: Selector | None = None, only: Sequence[Selector] | None = None) -> Any:
    """Build the root of an open checkpoint, or a part of it."""
    checkpoint, options = context.checkpoint, context.options
    node, depth = checkpoint.root, 0
    if at is not None:
        context.at = at.parts
        node, depth = checkpoint.find(at, TreeDecoder(context).load)
    is_inside = at is not None and depth < len(at.parts)
    is_whole = at is None and only is None
    start = at.parts if at else ()
    selected = [Selector((*start, *each.parts), exact=False) for each in only or [Selector((), exact=False)]]
    if only is not None:
        is_closed = is_inside or (isinstance(node, Tagged) and container_base(node) != "dict")
        if not is_closed or has_field(node, "modules"):
            spelled_out = [each for selector in only for each in meanings(selector, node, context)]
            node, only = narrowed(node, spelled_out, context), None
    (obj,) = TreeDecoder(context, device=options.device, mapped=options.mmap).load([node])
    if is_whole:
        checkpoint.check_the_rest()
    if context.outer is None and (message := context.about_changed_code()):
        context.warn_once("changed code", message)
    _warn_of_first_ranks(context, selected)
    if at is not None:
        obj = descend(obj, at, depth)
    return obj if only is None else narrow_loaded(obj, only)


def _warn_of_first_ranks(context: LoadContext, selected: Sequence[Selector]) -> None:
    """A model that is made of stages has one class, one order, and one value of a flag such as `is_last`."""
    if not (context.checkpoint.is_top and layout.HOLDERS in context.checkpoint.records):
        return
    holders = Holders.of(context.checkpoint.records)
    mixed = [(each.path, each.path) for each in holders.attributes]
    mixed += [
        (path, f"the {kind} of {path}") for _, path, kind in holders.mixed if kind != Mixture.PARAMETERS
    ]
    if names := [
        name for path, name in mixed if any(each.covers(tuple(path.split("/"))) for each in selected)
    ]:
        warn(
            f"The ranks that saved this each held a part, and do not agree on {listed(names)}. `load` goes by the "
            "lowest rank. Check that this suits the whole, or build the whole yourself and `restore` it."
        )


@dataclass(frozen=True)
class _Load:
    """One call of `load` or `loads`."""

    options: Options
    at: Selector | None
    only: Sequence[Selector] | None
    provided: Sequence[PathSpec]
    is_plain: bool

    @classmethod
    def of(cls, at: PathSpec | None, only: Iterable[PathSpec] | None, plain: bool, **keywords: Any) -> _Load:
        check_switches(plain=plain)
        if plain and (keywords["aliases"] or keywords["provide"]):
            raise ValueError("plain=True builds no object, so it has no use for `aliases` or `provide`.")
        selectors = (
            None if at is None else Selector.parse(at),
            None if only is None else Selector.parse_all(only),
        )
        return cls(resolve(**keywords), *selectors, list(keywords["provide"] or ()), plain)

    def run(self, checkpoint: Checkpoint) -> Any:
        with passed_on(self.options), uncollected():
            context = sole_root(context_for(checkpoint, self.options))
            if self.is_plain:
                from recordable.api.plain import load_plain  # It imports torch, which a `load` may not need.

                return load_plain(context, self.at, self.only)
            at = self.at and sole_meaning(self.at, context)
            if self.provided and checkpoint.has_manifest:
                _check_are_gaps(self.provided, at, checkpoint.manifest.gaps)
            loaded = rebuild(context, at, self.only)
            context.release()
            return loaded


def _check_are_gaps(specs: Sequence[PathSpec], at: Selector | None, gaps: Sequence[str]) -> None:
    """Beside a gap that is left open, a stray path is a typo. Otherwise a later release may have closed its gap."""
    start = at.parts if at else ()

    def gaps_below(*paths: Sequence[object]) -> set[str]:
        places = tuple("".join(f"{part}/" for part in path) for path in paths)
        return {gap for gap in gaps if f"{gap}/".startswith(places)}

    paths = [Selector.parse(spec).parts for spec in specs]
    filled = [gaps_below(parts, (*start, *parts)) for parts in paths]
    for spec, parts, its_gaps in zip(specs, paths, filled, strict=True):
        if not its_gaps:
            problem = f"provide={{{spec!r}: ...}} matches no gap."
            if gaps_below(start).difference(*filled):
                raise NotFoundError(
                    problem, path=show(parts), remedy=f"The checkpoint's gaps are: {', '.join(gaps)}."
                )
            warn(f"{problem} It is not used.")


@short_traceback
def load(
    where: Where,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    plain: bool = False,
    device: Device | None = None,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    provide: Provided | None = None,
    allow_pickle: bool | None = None,
    allow_code: bool | None = None,
    mmap: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Rebuild what is stored in a folder, or in the latest step of a run, with no model-building code.

    Args:
        where: A local path or an fsspec URL, such as "gs://bucket/exp".
        at: Return just this part, such as "model/encoder".
        only: Return the mapping with just these entries. A `*` stands for any one step.
        plain: Return tensors and plain values, such as a module's `state_dict`. This imports no stored class,
            and needs no trust.
        device: Put every tensor on this device, rather than where it was saved.
        trusted: Packages or full names that may be imported, besides your own code and the default allowlist.
        aliases: New names, or the classes themselves, for stored names.
        provide: Values, by path, for the gaps: what was left out when saving, such as a lambda.
        allow_pickle: Load pickled parts, which can run any code.
        allow_code: Run the source that was stored with `code=True`, in place of this program's. It can do anything.
        mmap: Map local tensors copy-on-write instead of reading them. This skips their checksums.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        New objects, which share with each other what the saved ones shared.

    Raises:
        NotFoundError: The folder holds no checkpoint, or a path matches nothing.
        CorruptError: A file is missing or damaged.
        UntrustedError: Loading would run code that you have not allowed.
        RebuildError: This program lacks a class, a package or a gap's value.
        UnsupportedError: The checkpoint needs a newer release.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save({"model": torch.nn.Linear(4, 2), "step": 100}, "exp")
        >>> recordable.load("exp", at="model")
        Linear(in_features=4, out_features=2, bias=True)
        >>> list(recordable.load("exp", at="model", plain=True))
        ['weight', 'bias']
    """
    refuse_open_file(where, "load", "loads")
    call = _Load.of(
        at,
        only,
        plain,
        device=device,
        trusted=trusted,
        aliases=aliases,
        provide=provide,
        allow_pickle=allow_pickle,
        allow_code=allow_code,
        mmap=mmap,
        storage_options=storage_options,
    )
    location = locate(where, call.options.storage_options)
    return read(location, call.run, unchecked=call.options.mmap, any_folder=True)


@short_traceback
def loads(
    data_or_file: bytes | bytearray | memoryview | BinaryFile,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    plain: bool = False,
    device: Device | None = None,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    provide: Provided | None = None,
    allow_pickle: bool | None = None,
    allow_code: bool | None = None,
) -> Any:
    """Rebuild what `dump` or `dumps` wrote.

    Args:
        data_or_file: The bytes, or a file opened with "rb", which is left just past the object that was read.
        at: Return just this part, such as "model/encoder".
        only: Return the mapping with just these entries. A `*` stands for any one step.
        plain: Return tensors and plain values, such as a module's `state_dict`. This imports no stored class,
            and needs no trust.
        device: Put every tensor on this device, rather than where it was saved.
        trusted: Packages or full names that may be imported, besides your own code and the default allowlist.
        aliases: New names, or the classes themselves, for stored names.
        provide: Values, by path, for the gaps: what was left out when saving, such as a lambda.
        allow_pickle: Load pickled parts, which can run any code.
        allow_code: Run the source that was stored with `code=True`, in place of this program's. It can do anything.

    Returns:
        New objects, as from `load`.

    Raises:
        EOFError: The file is at its end.
        NotFoundError: A path matches nothing.
        CorruptError: The bytes are damaged or cut short.
        UntrustedError: Loading would run code that you have not allowed.
        RebuildError: This program lacks a class, a package or a gap's value.

    Example:
        >>> recordable.loads(recordable.dumps({"weight": torch.ones(2), "step": 100}), at="step")
        100
    """
    file = (
        io.BytesIO(data_or_file) if isinstance(data_or_file, bytes | bytearray | memoryview) else data_or_file
    )
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError("`loads` takes bytes or a file opened with 'rb'. To read a folder, use `load`.")
    call = _Load.of(
        at,
        only,
        plain,
        device=device,
        trusted=trusted,
        aliases=aliases,
        provide=provide,
        allow_pickle=allow_pickle,
        allow_code=allow_code,
    )
    with reading("the stream"), open_stream(cast(BinaryIO, file)) as checkpoint:
        return call.run(checkpoint)
