"""Give rank 0's manifest what only other ranks have found: their classes, gaps and settings."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Sequence

from recordable.distributed.inventory import Notes
from recordable.engine.encoder import TreeEncoder
from recordable.names import script_name


def pool_notes(encoder: TreeEncoder, everyone: Sequence[Notes]) -> None:
    context = encoder.context
    for notes in everyone:
        context.classes.update({name: _named(name) for name in notes.classes if name not in context.classes})
        context.packages.update(notes.packages)
        context.gaps.update(notes.gaps)
        context.pickled += [place for place in notes.pickled if place not in context.pickled]
        context.external.update(dict.fromkeys(notes.external))
    if run := encoder.manifest.run:
        run = dataclasses.replace(run, settings=_agreed([notes.settings for notes in everyone]))
        encoder.manifest = dataclasses.replace(encoder.manifest, run=run)


def _named(name: str) -> object:
    """All ranks run one program, so this one can import another's class. None if that has no importable name."""
    is_in_script = name.startswith(prefix := f"{script_name()}.")
    try:
        return pkgutil.resolve_name(f"__main__:{name.removeprefix(prefix)}" if is_in_script else name)
    except (ImportError, AttributeError, ValueError):
        return None


def _agreed(everyone: Sequence[dict[str, str]]) -> dict[str, str]:
    """A setting that the ranks build differently is left out, or the next job would seem to have changed it."""
    settings = {path: value for each in everyone for path, value in each.items()}
    disputed = {path for each in everyone for path, value in each.items() if settings[path] != value}
    return {path: value for path, value in settings.items() if path not in disputed}
