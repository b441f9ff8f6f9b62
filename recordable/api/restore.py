"""`restore`: fill live objects from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from recordable.api.arguments import check_order, is_path
from recordable.api.notice import notice
from recordable.api.open import read, reading
from recordable.api.prepare import Preparation, RestoreRequest
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.where import locate
from recordable.distributed import collective_for
from recordable.distributed.collective import Collective
from recordable.engine.collector import uncollected
from recordable.engine.execute import execute
from recordable.engine.report import Outcome, RestoreReport
from recordable.errors import StorageError
from recordable.logs import warn
from recordable.paths import PathSpec, Rule, Selector
from recordable.selection import Selection, refuse_idle
from recordable.settings import Aliases, Where, check_switches, passed_on, resolve
from recordable.tracebacks import short_traceback
from stores import Location


def restore_from(location: Location, request: RestoreRequest, collective: Collective) -> Outcome:
    with passed_on(request.options), uncollected():
        if collective.is_collective:
            return _restore_on_all_ranks(location, request, collective)
        return read(location, lambda checkpoint: _restore_alone(checkpoint, request), any_folder=True)


def _restore_alone(checkpoint: Checkpoint, request: RestoreRequest) -> Outcome:
    prepared = Preparation.of(checkpoint, request, Collective())
    outcome = execute(checked := prepared.check(prepared.settle()))
    checked.matcher.context.release()
    return outcome


def _restore_on_all_ranks(location: Location, request: RestoreRequest, collective: Collective) -> Outcome:
    """No rank changes its target until all have checked theirs. None starts again if a save interferes."""
    guarded, request.selection.is_shared = reading(location), True
    checkpoint = collective.on_all(_open_once, location)
    created = collective.gather(checkpoint.has_manifest and checkpoint.manifest.created)
    collective.on_rank0(_check_same, location, created)
    prepared = collective.on_all(guarded(Preparation.of), checkpoint, request, collective)
    checked = collective.on_all(guarded(prepared.check), prepared.settle())
    idle = set(map(str, checked.matcher.scope.selection.idle()))
    is_idle = {selector: selector in idle for selector in map(str, request.selection.selectors)}
    collective.on_rank0(_refuse_idle_everywhere, collective.gather(is_idle))
    collective.on_all(_check_unchanged, location, checkpoint)
    return collective.on_all(guarded(execute), checked)


def _refuse_idle_everywhere(everyone: Sequence[Mapping[str, bool]]) -> None:
    """A selector has to match on one of the ranks that give it."""
    given = {selector: None for is_idle in everyone for selector in is_idle}
    refuse_idle([selector for selector in given if all(each.get(selector, True) for each in everyone)])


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
            remedy="Wait until no job is saving there, and restore again.",
        )


@short_traceback
def restore(
    target: object,
    where: Where,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    exclude: Iterable[PathSpec] | None = None,
    strict: bool = True,
    rename: Mapping[Any, PathSpec] | None = None,
    attributes: bool = False,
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
        only: Restore just these paths, counted from `target`. A `*` stands for any one step.
        exclude: Leave these paths as they are.
        strict: If false, missing and unexpected names go in the report instead of raising.
        rename: Live paths for stored ones, by prefix: {"h/*/mlp/c_fc": "h/*/mlp/up"}. Optimizer state follows.
        attributes: Also restore what modules have besides weights: plain attributes, non-persistent buffers,
            `requires_grad` and the mode.
        distributed: Restore on all `torch.distributed` ranks together, each reading its own share.
        trusted: Packages or full names that may be imported, besides your own code and the default allowlist.
        aliases: New names, or the classes themselves, for stored names.
        allow_pickle: Load pickled parts, which can run any code.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        A `RestoreReport` of all that is not as it was saved. One warning names what could change results.

    Raises:
        MismatchError: The checkpoint does not fit the target. The message lists every difference, or names
            the entry that does fit.
        NotFoundError: The folder holds no checkpoint, or a path matches nothing.
        CorruptError: A file is missing or damaged. The message says if the target is partly filled.
        UntrustedError: Loading would run code that you have not allowed.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save({"model": torch.nn.Linear(4, 2), "step": 100}, "exp")
        >>> state = {"model": torch.nn.Linear(4, 2), "step": 0}
        >>> recordable.restore(state, "exp")
        RestoreReport(missing=[], unexpected=[], different=[], replaced=[], overwritten=[])
        >>> state["step"]
        100
    """
    check_order("restore(target, where)", target, where, is_path)
    check_switches(strict=strict, attributes=attributes, distributed=distributed)
    options = resolve(
        trusted=trusted, aliases=aliases, allow_pickle=allow_pickle, storage_options=storage_options
    )
    part = None if at is None else Selector.parse(at)
    selection, rules = Selection.parse(only, exclude), Rule.parse_all(rename)
    request = RestoreRequest(target, options, selection, rules, strict, attributes, part)
    outcome = restore_from(locate(where, options.storage_options), request, collective_for(distributed))
    if message := notice(outcome, target, attributes=attributes):
        warn(message)
    return outcome.report()
