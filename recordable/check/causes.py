"""Why a resume was not exact, or did not happen, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass

from recordable.check.comparison import Comparison, Finding, state_differences
from recordable.check.events import Holder
from recordable.check.interruption import Pair
from recordable.check.trials import Trial
from recordable.format import layout
from recordable.outline.diff import GENERATORS


@dataclass(frozen=True)
class Cause:
    kind: str
    message: str


_MISCOUNTED = Cause(
    "step",
    "After resuming, the script repeated steps that were done. Start the loop from what `resume` returns, "
    "and save under the number of finished steps. If the loop begins by evaluating and saving, skip that just "
    "after a resume.",
)


@dataclass(frozen=True)
class Suspect:
    """A live object, and what became of it in the resumed trial."""

    name: str
    holder: Holder
    """As it was at the first save."""
    is_in_state: bool
    came_back: bool
    is_in_use: bool
    """Whether it changed between the two saves."""
    ends_otherwise: bool
    """Whether the two trials have it differently at the second save."""

    @property
    def is_lost(self) -> bool:
        """Gradients are gone again after the next update, so that they end the same proves nothing."""
        is_pending = self.holder.kind == "gradients" and bool(self.holder.fingerprint)
        return not self.came_back and (self.ends_otherwise or is_pending)

    @property
    def is_proof(self) -> bool:
        """Whether it spoils a resume even if the steps are equal, as a schedule does that has yet to drop.

        A loader or a generator may serve only to evaluate or to log.
        """
        matters = self.holder.kind not in ("loader", "generator")
        return matters and self.is_lost and self.is_in_use and self.ends_otherwise

    @property
    def is_doubtful(self) -> bool:
        """Whether equal steps leave open that it makes a difference later."""
        if self.is_in_state or self.holder.fingerprint is None or self.holder.kind in ("model", "gradients"):
            return False
        if self.is_in_use:
            return self.is_lost
        return self.holder.kind in ("optimizer", "scheduler") or not self.came_back

    def __str__(self) -> str:
        return f"The {self.holder.kind} `{self.name}` ({self.holder.class_name})"


def suspects_in(comparisons: list[Comparison], unbroken: Trial, resumed: Trial) -> list[Suspect]:
    stored = {name for event in unbroken.events for name, each in event.holders.items() if each.is_in_state}
    found: dict[str, Suspect] = {}
    for comparison in comparisons:
        first, second, again = (
            save.event for save in (comparison.pair.first, comparison.pair.second, comparison.resumed)
        )
        resumes = [event.holders for event in resumed.where("resumed") if event.process == again.process]
        for name, holder in first.holders.items():
            if name in second.holders and name in again.holders:
                restored = [each[name].fingerprint for each in resumes if name in each]
                end = second.holders[name].fingerprint
                suspect = Suspect(
                    name,
                    holder,
                    is_in_state=name in stored,
                    came_back=holder.fingerprint in restored if restored else name in stored,
                    is_in_use=holder.fingerprint != end,
                    ends_otherwise=again.holders[name].fingerprint != end,
                )
                found.setdefault(name, suspect)
    return list(found.values())


def why_inexact(
    findings: list[Finding], suspects: list[Suspect], pairs: list[Pair], resumed: Trial
) -> list[Cause]:
    """`findings` are those that matter."""
    if any(_repeats_a_step(pair, resumed) for pair in pairs):
        return [_MISCOUNTED]  # Then everything differs, whatever else is wrong.
    if lost := [each for each in suspects if (each.is_lost if findings else each.is_proof)]:
        # Pending gradients may be ones that the script discards, so they rule out no other cause.
        is_open = all(each.holder.kind == "gradients" for each in lost)
        also = (_nondeterminism(findings) or _plain_loader(suspects)) if is_open else None
        return [*dict.fromkeys(map(_lost, lost)), *([also] if also else [])]
    return [_guess(findings, suspects, any(_has_unsaved_ranks(pair, resumed) for pair in pairs))]


def lost_epochs(comparisons: list[Comparison]) -> list[str]:
    """A loop over `range(epochs)` that starts from 0 again saves the same steps, but ends too late.

    It is only a note, since a loop that ends by its steps may count the same way.
    """
    first = comparisons[0]
    expected, found = first.pair.second.event.epochs, first.resumed.event.epochs
    return [
        f"The variable `{name}` was {number} at that step, but {found[name]} after the resume. If it decides when "
        "training ends, a resumed job trains for too long: start that loop from `loader.epoch`."
        for name, number in expected.items()
        if found.get(name, number) < number
    ]


def why_not_resumed(pair: Pair, trial: Trial) -> list[Cause]:
    run = pair.first.event
    if not (opened := trial.where("opened")):
        return []
    if any((event.twin, event.step) == (run.twin, run.step) for event in trial.where("resumed")):
        return [_MISCOUNTED]
    if all(event.twin != run.twin for event in opened):
        message = f"This time its Run was in {opened[0].name}. Give the Run the same folder at every start."
    else:
        message = (
            "Call `run.resume(state)` at every start: on a new run it returns 0. If a flag asks for it, add that "
            "flag to the command. A test such as os.path.exists does not see the steps of a check."
        )
    return [Cause("resume", message)]


def _repeats_a_step(pair: Pair, resumed: Trial) -> bool:
    """Whether the script trained, and then saved the step that it had resumed from."""
    again = next((save for save in pair.saves_in(resumed) if save.step == pair.first.step), None)
    return any(each.change == "tensor" for each in state_differences(pair.first, again)) if again else False


def _lost(suspect: Suspect) -> Cause:
    if suspect.holder.kind == "gradients":
        message = (
            "Gradients were pending at the save, and they are not stored. Unless the script discards them, "
            "save just after `optimizer.step()`, not while accumulating."
        )
    elif suspect.is_in_state:
        message = f"{suspect} did not come back, though the state refers to it. Make it an entry of its own."
    else:
        message = f"{suspect} is not in the state. Add the object itself."
    return Cause(suspect.holder.kind, message)


def _guess(findings: list[Finding], suspects: list[Suspect], has_unsaved_ranks: bool) -> Cause:
    """No object was seen to be lost, so this goes by what differs."""
    opaque = [each for each in findings if not each.is_plain]
    if cause := _nondeterminism(findings):
        return cause
    if opaque and has_unsaved_ranks:
        return Cause(
            "ranks",
            "Only one rank saves, so every rank resumes with that rank's RNG state. Give the Run distributed=True, "
            "and call `save` on every rank.",
        )
    if opaque and (cause := _plain_loader(suspects)):
        return cause
    if any(each.difference.path[:1] == GENERATORS for each in opaque):
        return Cause(
            "global generators",
            "The global RNG state differs. Set the seeds, and build whatever draws random numbers, before "
            "`resume`. Code that draws random numbers after a save has to run after a resume too, and a batch "
            "that was fetched ahead of the save belongs in the state.",
        )
    return Cause(
        "unknown",
        "Look for something that changes in training and is not in the state: a counter, a running mean, a "
        "module's plain attribute, or work that follows the save and that a resume skips.",
    )


def _nondeterminism(findings: list[Finding]) -> Cause | None:
    if not any(each.varies and not each.is_plain for each in findings):
        return None
    return Cause(
        "nondeterminism",
        "Two resumes from the same step differ too. Seed whatever is random and outside the state, such as a split "
        "of the data, or add it to the state. On a GPU, also call torch.use_deterministic_algorithms(True).",
    )


def _plain_loader(suspects: list[Suspect]) -> Cause | None:
    """It has no position to read, so it is never seen to be lost."""
    for each in suspects:
        if each.holder.kind == "loader" and each.holder.fingerprint is None:
            remedy = "Use a recordable.ResumableLoader, and add that to the state."
            return Cause("loader", f"{each} may have begun its epoch again. {remedy}")
    return None


def _has_unsaved_ranks(pair: Pair, resumed: Trial) -> bool:
    readers = {event.process for event in resumed.where("resumed") if event.twin == pair.first.event.twin}
    return len(readers) > max(len(layout.rank_records(pair.first.open().files.listing)), 1)
