"""What the library calls so that `recordable check` can watch it. In any other process, these do nothing.

Whatever writes or deletes at a user's location passes it through `destination` first, as a `Run`'s second
location would. Whatever decides by the clock when to save has to count its calls instead if `IS_CHECKED`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from stores import Entry, Location

SCRATCH_VARIABLE, SOCKET_VARIABLE = "_RECORDABLE_CHECK_SCRATCH", "_RECORDABLE_CHECK_SOCKET"

IS_CHECKED = SCRATCH_VARIABLE in os.environ

if IS_CHECKED:
    from recordable.check.probe import Probe

    _probe = Probe(os.environ[SCRATCH_VARIABLE], os.environ[SOCKET_VARIABLE])


def destination(location: Location) -> Location:
    """Where to write what is meant for a location."""
    return _probe.destination(location) if IS_CHECKED else location


def source(location: Location) -> Location:
    """Where to read a location: in the scratch folder if it has been written there, or else in its real place."""
    return _probe.source(location) if IS_CHECKED else location


def written_in(folder: Location) -> Sequence[Entry]:
    """What a listing of a folder lacks, because it went to the scratch folder."""
    return _probe.scratch.twin(folder).list() if IS_CHECKED else ()


def run_folder(location: Location) -> Location:
    """Where a `Run` keeps its steps."""
    return _probe.run_folder(location) if IS_CHECKED else location


def resumed(folder: Location, step: int | None, state: object) -> None:
    if IS_CHECKED:
        _probe.report("resumed", folder, step, state)


def saved(folder: Location, step: int, state: object) -> None:
    """Call it on one rank, once the step is committed. It never returns if the check has seen enough."""
    if IS_CHECKED:
        _probe.report("saved", folder, step, state)
