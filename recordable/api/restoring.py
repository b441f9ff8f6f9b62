"""`restore`: fill live objects from a checkpoint."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from recordable.api import opening
from recordable.api.loading import rebuild
from recordable.api.opening import Opened
from recordable.api.saving import dumps
from recordable.api.selecting import node_at
from recordable.checkpoint import layout
from recordable.checkpoint.access import location_of, storage_errors
from recordable.checkpoint.stream import open_stream
from recordable.distributed import ranks
from recordable.distributed.team import Team, team_for
from recordable.engine import joining
from recordable.engine.restorer import Restorer, RestoreReport
from recordable.errors import MismatchError, StorageError
from recordable.feedback import warn
from recordable.paths import PathSpec, Selection, Selector
from recordable.settings import Aliases, Where, check_switches, options
from stores import Location

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """What to restore into."""

    target: object
    selection: Selection = field(default_factory=lambda: Selection(None, None))
    at: PathSpec | None = None
    strict: bool = True
    generators: object = None


def restore_from(location: Location, request: Request, team: Team) -> RestoreReport:
    if team.is_collective:
        return _restore_together(location, request, team)
    return opening.read(location, lambda opened: _prepare(request, opened, team)())


def _restore_together(location: Location, request: Request, team: Team) -> RestoreReport:
    """No rank changes its target until all have checked theirs. None starts again if a save interferes."""
    from recordable.codecs.torch.sharded import shards

    def open_now() -> Opened:
        return opening.read(location, lambda opened: opened)

    def guarded(call: Callable[[], T]) -> T:
        with (
            storage_errors(f"read {location}"),
            opened.source.parsing(opened.path),
            joining.holding(shards, []),
        ):
            return call()

    def check_same(versions: list[object]) -> list[object]:
        if len(set(versions)) > 1:
            raise StorageError(
                f"The ranks see different checkpoints in {location}. Is a job still saving there?"
            )
        return versions

    def prepare() -> Callable[[], RestoreReport]:
        apply = _prepare(request, opened, team)
        if opened.source.records.files.is_lent:  # A user's `load` read files that no checksum guarded.
            check_same([_version(opened), _version(open_now())])
        return apply

    opened = team.together(open_now)
    team.exchange(lambda: _version(opened), check_same)
    apply = team.together(lambda: guarded(prepare))
    return team.together(lambda: guarded(apply))


def _version(opened: Opened) -> object:
    return opened.manifest and opened.manifest.created


def _prepare(request: Request, opened: Opened, team: Team) -> Callable[[], RestoreReport]:
    """Check everything, and return the call that changes the target."""
    selector, records = Selector.parse(() if request.at is None else request.at), opened.source.records
    node, depth = node_at(opened.root, selector, opened.source)
    if opened.is_older or depth < len(selector.parts):
        # Only loading can open this, so load it, and restore from a checkpoint of the result.
        with open_stream(io.BytesIO(dumps(rebuild(opened, request.at)))) as checkpoint:
            return _prepare(replace(request, at=None), opening.open_checkpoint(checkpoint), team)

    targets = [(request.target, node, ())]
    if request.generators is not None:
        if not (opened.manifest and opened.manifest.generators):
            place = records.files.describe("")
            raise MismatchError(f"{place} holds no random generators, as no Run saved it. Use `restore`.")
        targets.append((request.generators, records[opened.manifest.generators].root, ()))
    generators = ranks.take_own(records, team.rank, [node for _, node, _ in targets[1:]])

    restorer = Restorer(opened.source, request.selection, strict=request.strict)
    steps = restorer.check(targets)
    saved_ranks = len(layout.process_records(records.files.listing)) or 1
    if saved_ranks != team.size and any(id(node) in restorer.bound.built for node in generators):
        warn(
            f"This was saved by {saved_ranks} processes and is restored by {team.size}, so the random streams "
            "will differ from those of an unbroken run."
        )
    is_everything = request.at is None and request.selection.is_everything and not restorer.report.unexpected
    checks_rest = is_everything and not team.is_collective  # A rank reads only its share.
    return lambda: restorer.apply(steps, opened.check_the_rest if checks_rest else lambda: None)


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
    """Fill live objects in place. All names and shapes are checked before anything changes.

    Args:
        at: The part of the checkpoint that `target` corresponds to.
        only: Restore just these paths, counted from `target`.
        exclude: Leave these paths as they are.
        strict: If false, missing and unexpected names go in the report instead of raising.
        distributed: Restore as a collective of all `torch.distributed` ranks, each reading its own share.

    The other keywords are those of `load`.
    """
    check_switches(strict=strict, distributed=distributed)
    request = Request(target, Selection(only, exclude), at, strict)
    with options(
        trusted=trusted, aliases=aliases, allow_pickle=allow_pickle, storage_options=storage_options
    ):
        return restore_from(location_of(where), request, team_for(distributed))
