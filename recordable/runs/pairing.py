"""A run and its mirror as one: whether they belong together, and which of their steps count."""

from __future__ import annotations

from recordable.errors import MismatchError
from recordable.runs.history import History
from recordable.runs.timeline import Stretches, Timeline
from recordable.runs.transfer import shared_steps


def merged(local: History, mirror: History | None, went_back: Stretches = ()) -> Timeline:
    """Where the two have gone different ways, the mirror wins: it is what the last job had."""
    if mirror is None:
        return local.timeline(went_back)
    ours, theirs = local.timeline().head, mirror.timeline().head
    has_forked = ours and theirs and not (ours.follows(theirs) or theirs.follows(ours))
    steps, lost = [*local.steps.values(), *mirror.steps.values()], mirror.lost_folders | local.lost_folders
    return Timeline(local.folder, steps, lost, theirs if has_forked else None, went_back)


def check_is_same_run(local: History, mirror: History) -> None:
    """Steps of release 1.0 carry no id, so then the two need a step in common, and none that clashes."""
    ours, theirs = local.timeline().head, mirror.timeline().head
    if not (ours and theirs) or (ours.run_id and ours.run_id == theirs.run_id):
        return
    remedy = "Give each run its own mirror. To go on with the mirror's run, call `resume` on an empty folder."
    if not (ours.run_id and theirs.run_id):
        shared, taken = shared_steps(local, mirror), {step.sequence for step in local.steps.values()}
        clashes = any(verdict is False and mirror.steps[n].sequence in taken for n, verdict in shared.items())
        if any(shared.values()) and not clashes:
            return
        remedy += (
            " If it is an earlier copy of this one, bring it up to date with `recordable copy --replace`."
        )
    raise MismatchError(
        f"The mirror {mirror.folder} holds another run than {local.folder}.",
        file=mirror.folder,
        remedy=remedy,
    )
