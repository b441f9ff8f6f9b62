"""The warnings of a save: what a later load or resume will trip over, and what the save itself destroys."""

from __future__ import annotations

import posixpath
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from recordable.engine.context import SaveContext
from recordable.errors import RebuildError
from recordable.format import layout
from recordable.logs import listed, warn
from recordable.names import is_findable
from recordable.settings import Options
from recordable.trust.importer import Importer

_PLAIN_DATA = ("builtins.dict", "builtins.list", "collections.OrderedDict", "collections.deque")
"""These are records only while they are large."""


@dataclass
class Forewarnings:
    """Each thing is said once, however often a `Run` saves it."""

    _said: set[str] = field(default_factory=set)

    def after_encoding(self, context: SaveContext) -> None:
        if gaps := self._new(f"{place} ({reason})" for place, reason in context.gaps.items()):
            first = "Use named functions, or" if any(context.gaps_for_pickle.values()) else "Try"
            remedy = f" {first} pickle_fallback=True." if context.gaps_for_pickle else ""
            warn(
                f"Saved without {listed(gaps, '; ')}. Restoring needs a live counterpart of each, which it keeps, "
                f"and `load` needs them in `provide=`.{remedy}"
            )
        if cautions := self._new(dict.fromkeys(context.cautions)):
            warn(f"A resume from this save will not be exact: {listed(cautions, '; ')}.")
        if external := self._new(context.external):
            warn(
                f"The checkpoint does not hold the files that {listed(external)} may read, "
                "just their paths. `verify` does not check them, so keep them in place and unchanged."
            )
        if shortfalls := self._new(context.code_shortfalls):
            warn(f"Some source could not be stored: {listed(shortfalls, '; ')}.")
        if lost := self._new(name for name, each in context.classes.items() if not is_findable(each)):
            warn(
                f"`load` will not find {listed(lost)} under that name, and will need it in `aliases=`. Define a "
                "class at the top of a module, and bind it to its own name. `restore` can still fill live objects."
            )

    def of_trust(self, context: SaveContext, held: Container[str], options: Options) -> None:
        """`held` are the names in the state as the script builds it, and `options` those of its resume."""
        importer, refused = Importer(options), []
        for name in context.restored_classes:
            with suppress(RebuildError):  # That it cannot be found has been said.
                if name not in held and f"trust {name}" not in self._said and not importer.allows(name):
                    refused.append(name)
            self._said.add(f"trust {name}")
        if refused:
            warn(
                f"Resuming from this step will need trust, since the state did not hold {listed(refused)} when "
                f"`resume` was called. Call it inside `with recordable.options(trusted={refused!r}):`."
            )

    def _new(self, findings: Iterable[str]) -> list[str]:
        new = [each for each in findings if each not in self._said]
        self._said.update(new)
        return new


def warn_of_dropped_records(folder: object, before: Iterable[str], after: Iterable[str]) -> None:
    """Given the records of a checkpoint, and those of the save that is about to overwrite it."""
    kept = layout.folders_above(after)
    records = (path for path in before if layout.class_name(path) not in _PLAIN_DATA)
    gone = {posixpath.dirname(layout.class_folder(path)) for path in records} - kept - {""}
    if outermost := sorted(place for place in gone if gone.isdisjoint(layout.folders_above([place]))):
        names = [posixpath.basename(place) for place in outermost]
        warn(
            f"This save drops {listed(names)} from {folder}, since a folder holds one checkpoint. Save all the "
            "entries together, use another folder, or pass replace=True if that is intended."
        )
