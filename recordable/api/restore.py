"""`restore`: fill live objects from a checkpoint."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordable.api.load import rebuild
from recordable.api.open import context_for, read, reading, sole_root
from recordable.api.save import dumps
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.stream import open_stream
from recordable.distributed import collective_for, per_rank
from recordable.distributed.collective import Collective
from recordable.engine.decoder import TreeDecoder
from recordable.engine.execute import CheckedPlan, check, execute
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import RestoreReport
from recordable.errors import MismatchError, StorageError
from recordable.format import layout
from recordable.logs import warn
from recordable.paths import PathSpec, Selection, Selector
from recordable.settings import Aliases, Options, Where, check_switches, passed_on, resolve
from stores import Location, locate


@dataclass(frozen=True)
class RestoreRequest:
    target: object
    options: Options
    selection: Selection = field(default_factory=lambda: Selection(None, None))
    at: Selector | None = None
    strict: bool = True
    generators: object = None
    """What stands for the global random generators, if a `Run` is resuming."""


def restore_from(location: Location, request: RestoreRequest, collective: Collective) -> RestoreReport:
    with passed_on(request.options):
        if collective.is_collective:
            return _restore_on_all_ranks(location, request, collective)
        return read(
            location, lambda checkpoint: execute(_prepare(checkpoint, request, collective)), any_folder=True
        )


def _restore_on_all_ranks(
    location: Location, request: RestoreRequest, collective: Collective
) -> RestoreReport:
    """No rank changes its target until all have checked theirs. None starts again if a save interferes."""
    guarded = reading(location)
    checkpoint = collective.on_all(_open_once, location)
    created = collective.gather(checkpoint.has_manifest and checkpoint.manifest.created)
    collective.on_rank0(_check_same, location, created)
    checked = collective.on_all(guarded(_prepare), checkpoint, request, collective)
    collective.on_all(_check_unchanged, location, checkpoint)
    return collective.on_all(guarded(execute), checked)


def _open_once(location: Location) -> Checkpoint:
    return read(location, lambda checkpoint: checkpoint, any_folder=True)


def _check_unchanged(location: Location, checkpoint: Checkpoint) -> None:
    # A user's `load` read files that no checksum guarded.
    if checkpoint.files.is_lent and checkpoint.has_manifest:
        _check_same(location, [checkpoint.manifest.created, _open_once(location).manifest.created])


def _check_same(location: Location, versions: Sequence[object]) -> None:
    if len(set(versions)) > 1:
        raise StorageError(
            f"The ranks see different checkpoints in {location}.",
            file=location,
            remedy="Is a job still saving there?",
        )


def _prepare(checkpoint: Checkpoint, request: RestoreRequest, collective: Collective) -> CheckedPlan:
    """The match and check phases, which leave the target as it is."""
    context = sole_root(context_for(checkpoint, request.options))
    checkpoint, at = context.checkpoint, request.at
    node, depth = checkpoint.find(at, TreeDecoder(context).load) if at else (checkpoint.root, 0)
    if checkpoint.is_legacy or (at and depth < len(at.parts)):
        # Only loading can open this, so load it, and restore from a checkpoint of the result.
        with open_stream(io.BytesIO(dumps(rebuild(context, at)))) as copy:
            return _prepare(copy, dataclasses.replace(request, at=None), collective)
    targets = [(request.target, node)]
    if request.generators is not None:
        if not checkpoint.manifest.generators:
            problem = f"{checkpoint} holds no random generators, as no Run saved it."
            raise MismatchError(problem, file=checkpoint, remedy="Use `restore`.")
        targets.append((request.generators, checkpoint.records[checkpoint.manifest.generators].root))

    saved_ranks, generators = len(layout.rank_records(checkpoint.files.listing)) or 1, []
    if max(saved_ranks, collective.size) > 1:
        global_generators = [node for _, node in targets[1:]]
        generators = per_rank.select_rank(checkpoint.records, collective.rank, global_generators)
    matcher = TreeMatcher(context, request.selection, is_collective=collective.is_collective)
    plan = matcher.match_all(targets)
    is_everything = at is None and request.selection.is_everything and not plan.unexpected
    # A rank reads only its share.
    checked = check(
        matcher, strict=request.strict, checks_the_rest=is_everything and not collective.is_collective
    )
    if saved_ranks != collective.size and any(matcher.counterpart(node) is not None for node in generators):
        warn(
            f"This was saved by {saved_ranks} processes and is restored by {collective.size}, so the random "
            "streams will differ from those of an unbroken run."
        )
    return checked


def restore(
    target: object,
    where: Where,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    exclude: Iterable[PathSpec] | None = None,
    strict: bool = True,
    distributed: bool = False,
    trusted: Iterable[str] = (),
    aliases: Aliases | None = None,
    allow_pickle: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> RestoreReport:
    """Fill live objects in place from a checkpoint. All names and shapes are checked before anything changes.

    Args:
        target: A module, an optimizer, a tensor, or a container of those. Numbers and strings are replaced in
            their container, so read them from there afterwards.
        where: A local path or an fsspec URL, such as "gs://bucket/exp".
        at: The part of the checkpoint that `target` corresponds to, such as "model".
        only: Restore just these paths, counted from `target`.
        exclude: Leave these paths as they are.
        strict: If false, missing and unexpected names go in the report instead of raising.
        distributed: Restore on all `torch.distributed` ranks together, each reading its own share.
        trusted: Packages or full names that may be imported, besides your own code and the default allowlist.
        aliases: New names, or the classes themselves, for stored names.
        allow_pickle: Load pickled parts, which can run any code.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        A report with three lists of paths. `missing` is live but not stored, `unexpected` is stored but not
        live, and `different` is whatever else is not as it was saved.

    Raises:
        MismatchError: The checkpoint does not fit the target. The message lists every difference.
        NotFoundError: The folder holds no checkpoint, or a path matches nothing.
        CorruptError: A file is missing or damaged. The message says if the target is partly filled.
        UntrustedError: Loading would run code that you have not allowed.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save({"model": torch.nn.Linear(4, 2), "step": 100}, "exp")
        >>> state = {"model": torch.nn.Linear(4, 2), "step": 0}
        >>> recordable.restore(state, "exp")
        RestoreReport(missing=[], unexpected=[], different=[])
        >>> state["step"]
        100
    """
    check_switches(strict=strict, distributed=distributed)
    options = resolve(
        trusted=trusted, aliases=aliases, allow_pickle=allow_pickle, storage_options=storage_options
    )
    part = None if at is None else Selector.parse(at)
    request = RestoreRequest(target, options, Selection(only, exclude), part, strict)
    return restore_from(locate(where, options.storage_options), request, collective_for(distributed))
