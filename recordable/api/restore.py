"""`restore`: fill live objects from a checkpoint."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recordable.api.load import rebuild
from recordable.api.notice import notice
from recordable.api.open import context_for, read, reading, sole_root
from recordable.api.save import dumps
from recordable.api.select import sole_meaning
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.stream import open_stream
from recordable.distributed import collective_for, per_rank
from recordable.distributed.collective import Collective, world_size
from recordable.engine.codec import Scope
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.engine.execute import CheckedPlan, check, execute
from recordable.engine.match import TreeMatcher
from recordable.engine.report import Outcome, RestoreReport
from recordable.errors import MismatchError, StorageError
from recordable.format import layout
from recordable.format.records import Node, Record
from recordable.logs import warn
from recordable.paths import PathSpec, Rule, Selector
from recordable.selection import Selection, Survey
from recordable.settings import Aliases, Options, Where, check_switches, passed_on, resolve
from stores import Location, locate


@dataclass(frozen=True)
class RestoreRequest:
    target: object
    options: Options
    selection: Selection
    rules: list[Rule]
    strict: bool
    attributes: bool
    at: Selector | None = None
    generators: object = None
    """What stands for the global random generators, if a `Run` is resuming."""


def restore_from(location: Location, request: RestoreRequest, collective: Collective) -> Outcome:
    with passed_on(request.options):
        if collective.is_collective:
            return _restore_on_all_ranks(location, request, collective)
        return read(
            location, lambda checkpoint: execute(_prepare(checkpoint, request, collective)), any_folder=True
        )


def _restore_on_all_ranks(location: Location, request: RestoreRequest, collective: Collective) -> Outcome:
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
    checkpoint, at = context.checkpoint, request.at and sole_meaning(request.at, context)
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
    matcher = _match(targets, context, request, collective)
    is_everything = matcher.scope.is_whole and not matcher.plan.unexpected
    # A rank reads only its share.
    checked = check(matcher, checks_the_rest=is_everything and not collective.is_collective)
    if saved_ranks != collective.size and any(matcher.counterpart(node) is not None for node in generators):
        warn(
            f"This was saved by {saved_ranks} processes and is restored by {collective.size}, so the random "
            "streams will differ from those of an unbroken run."
        )
    return checked


def _match(
    targets: list[tuple[object, Node]], context: LoadContext, request: RestoreRequest, collective: Collective
) -> TreeMatcher:
    scope = Scope(
        request.selection,
        is_whole=request.at is None and request.selection.is_everything,
        is_strict=request.strict,
        is_collective=collective.is_collective,
        has_other_ranks=world_size() > 1,
        is_resume=request.generators is not None,
        attributes=request.attributes,
    )
    stored = TreeDecoder(context, device="cpu")
    matcher = TreeMatcher(context, scope, stored)
    if request.rules:
        from recordable.api.rename import renamed  # It needs torch, which plain data is restored without.

        record = Record(context.checkpoint.records, context.checkpoint.root_path)
        targets[0] = request.target, renamed(targets[0][1], record, request.target, request.rules, matcher)
    if any(selector.pattern for selector in scope.selection.selectors):
        survey = Survey(scope.selection)
        TreeMatcher(context, dataclasses.replace(scope, selection=survey), stored).match_all(targets[:1])
        matcher.scope = dataclasses.replace(scope, selection=survey.result())
    matcher.match_all(targets)
    return matcher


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
        MismatchError: The checkpoint does not fit the target. The message lists every difference.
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
