"""`restore`: fill live objects from a checkpoint."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import Any

from recordable.api import opening
from recordable.api.loading import rebuild
from recordable.api.opening import Opened
from recordable.api.saving import dumps
from recordable.api.selecting import node_at
from recordable.checkpoint.reader import location_of
from recordable.checkpoint.stream import open_stream
from recordable.engine.restorer import Restorer, RestoreReport
from recordable.errors import MismatchError
from recordable.paths import PathSpec, Selection, Selector
from recordable.settings import Aliases, Where, options


def fill(
    target: object,
    opened: Opened,
    selection: Selection,
    *,
    at: PathSpec | None = None,
    strict: bool = True,
    generators: object = None,
) -> RestoreReport:
    selector = Selector.parse(() if at is None else at)
    node, depth = node_at(opened.root, selector, opened.source)
    if opened.is_older or depth < len(selector.parts):
        # Only loading can open this, so load it, and restore from a checkpoint of the result.
        with open_stream(io.BytesIO(dumps(rebuild(opened, at)))) as checkpoint:
            return fill(target, opening.open_checkpoint(checkpoint), selection, strict=strict)

    targets = [(target, node, ())]
    if generators is not None:
        if not (opened.manifest and opened.manifest.generators):
            place = opened.source.records.files.describe("")
            raise MismatchError(f"{place} holds no random generators, as no Run saved it. Use `restore`.")
        targets.append((generators, opened.source.records[opened.manifest.generators].root, ()))
    restorer = Restorer(opened.source, selection, strict=strict)
    steps = restorer.check(targets)
    is_everything = at is None and selection.is_everything and not restorer.report.unexpected
    return restorer.apply(steps, opened.check_the_rest if is_everything else lambda: None)


def restore(
    target: object,
    where: Where,
    *,
    at: PathSpec | None = None,
    only: Iterable[PathSpec] | None = None,
    exclude: Iterable[PathSpec] | None = None,
    strict: bool = True,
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

    The other keywords are those of `load`.
    """
    selection = Selection(only, exclude)
    with options(
        trusted=trusted, aliases=aliases, allow_pickle=allow_pickle, storage_options=storage_options
    ):
        return opening.read(
            location_of(where), lambda opened: fill(target, opened, selection, at=at, strict=strict)
        )
