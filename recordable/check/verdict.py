"""The course of a check, and what it comes to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from recordable.check import causes
from recordable.check.causes import Cause
from recordable.check.comparison import Comparison, Finding, state_differences
from recordable.check.interruption import (
    Interruption,
    Pair,
    has_saved_twice,
    interruption_of,
    saves_that_count,
)
from recordable.check.trials import Sandbox, Trial, sandbox
from recordable.logs import listed
from recordable.paths import show
from recordable.trust.preview import needing_trust

Announce: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["exact", "inexact", "failed", "undecided"]
    summary: str
    causes: Sequence[Cause] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    pairs: Sequence[Pair] = ()
    needs_trust: Sequence[str] = ()
    gaps: Sequence[str] = ()
    pickled: Sequence[str] = ()


def check(command: Sequence[str], announce: Announce) -> Verdict:
    with sandbox(command) as box:
        announce(
            "The command runs up to three times, and so do its side effects, such as logs and uploads. Only "
            "what recordable writes goes to a scratch folder."
        )
        announce("1. Running it until its second save")
        unbroken = box.run(has_saved_twice)
        if not (interruption := interruption_of(unbroken)):
            return Verdict("undecided", _why_not_twice(unbroken), notes=list(_idle_runs(unbroken, [])))
        verdict = _resume(box, interruption, announce)
        pairs = interruption.pairs
        manifests = [pair.second.open().manifest for pair in pairs]
        return replace(
            verdict,
            notes=[*verdict.notes, *_idle_runs(unbroken, pairs)],
            pairs=pairs,
            needs_trust=sorted({name for each in manifests for name in needing_trust(each)}),
            gaps=sorted({path for each in manifests for path in each.gaps}),
            pickled=sorted({path for each in manifests for path in each.pickled}),
        )


def _resume(box: Sandbox, interruption: Interruption, announce: Announce) -> Verdict:
    announce(f"2. Running it again from step {interruption.pairs[0].first.step}")
    resumed = box.run(interruption.is_over_in, interruption.after)
    if failure := _failure(interruption, resumed):
        return failure
    comparisons = [
        Comparison.of(pair, save) for pair in interruption.pairs if (save := pair.repeated_in(resumed))
    ]
    if any(each.findings for each in comparisons):
        announce("3. Resuming once more, to see which differences repeat")
        control = box.run(interruption.is_over_in, interruption.after)
        comparisons = [each.with_control(each.pair.repeated_in(control)) for each in comparisons]
    return _judge(comparisons, interruption, resumed)


def _failure(interruption: Interruption, resumed: Trial) -> Verdict | None:
    """The verdict on a resumed trial that gave nothing to compare."""
    if not interruption.is_resumed_in(resumed):
        ending = "started afresh" if resumed.status is None else _ending(resumed)
        summary = f"Run again, the command {ending} without reading step {interruption.pairs[0].first.step}."
        return Verdict("failed", summary, causes.why_not_resumed(interruption.pairs[0], resumed))
    for pair in interruption.pairs:
        if not (again := pair.repeated_in(resumed)):
            return _never_repeated(pair, resumed)
        if pair.is_retrained_by(again):
            summary = (
                f"Run again, the command read step {pair.first.step}, but took as many optimizer steps to reach "
                f"step {again.step} as from the start."
            )
            return Verdict("failed", summary, causes.why_not_resumed(pair, resumed))
    return None


def _never_repeated(pair: Pair, resumed: Trial) -> Verdict:
    start, second = f"Resumed from step {pair.first.step}, the command", pair.second.step
    has_ended_without_saving = resumed.status == 0 and not pair.saves_in(resumed)
    if resumed.status or has_ended_without_saving:
        return Verdict("failed", f"{start} {_ending(resumed)} before it saved step {second}.")
    return Verdict(
        "undecided",
        f"{start} did not save step {second} of {pair.second.event.name} again, so there is nothing to compare. "
        "For the check, save at fixed steps, such as whenever `step % 100 == 0`.",
    )


def _judge(comparisons: list[Comparison], interruption: Interruption, resumed: Trial) -> Verdict:
    first, second = interruption.pairs[0].first.step, interruption.pairs[0].second.step
    start = f"Resumed from step {first}, the command"
    findings = [finding for each in comparisons for finding in each.findings]
    mattering = [each for each in findings if each.matters]
    notes = []
    if excused := [show(each.difference.path) for each in findings if not each.matters]:
        notes.append(
            f"These do not count, since they are times or logs, or differ in every run: {listed(excused)}."
        )
    suspects = causes.suspects_in(comparisons, interruption.unbroken, resumed)
    notes += causes.lost_epochs(comparisons)
    if mattering or any(each.is_proof for each in suspects):
        summary = (
            f"{start} saved a different step {second}."
            if mattering
            else f"{start} saved the same step {second}, but it had lost state that later steps may depend on."
        )
        found = causes.why_inexact(mattering, suspects, interruption.pairs, resumed)
        return Verdict("inexact", summary, found, findings, notes)
    if not any(state_differences(pair.first, pair.second) for pair in interruption.pairs):
        summary = (
            f"The state is the same in steps {first} and {second}, so a resume proves nothing. Put the objects "
            "that training changes in it, and train between the saves."
        )
        return Verdict("undecided", summary)
    notes += [
        f"{each} is not in the state. That made no difference up to step {second}, but it may later."
        for each in suspects
        if each.is_doubtful
    ]
    if any(pair.hides_accumulation for pair in interruption.pairs):
        notes.append(f"Gradients were pending at step {second}, and a resume from there would lose them.")
    return Verdict("exact", f"{start} saved the same step {second}.", findings=findings, notes=notes)


def _why_not_twice(trial: Trial) -> str:
    if trial.status:
        hint = " If it missed a checkpoint's files: under a check, they are not at their usual path."
        has_written = bool(trial.saves or trial.where("wrote"))
        return f"The command {_ending(trial)} before its second save.{hint * has_written}"
    if trial.where("opened"):
        saved = "never saved twice in one process" if saves_that_count(trial) else "saved no step"
        but = ", not counting step 0" * any(save.step == 0 for save in trial.saves)
        return f"The command {saved}{but}. Train for longer, or save more often."
    if trial.where("wrote"):
        return (
            "The command saves without a Run, so nothing says which save is which step, and its own test for an "
            "earlier checkpoint would miss the scratch folder. Use `Run.resume` and `Run.save`."
        )
    return (
        "The command opened no recordable.Run, so it has no steps to compare. If it did, it runs in a container "
        "or with a release that has no `check`, and it wrote to its real checkpoints."
    )


def _ending(trial: Trial) -> str:
    return f"failed with status {trial.status}" if trial.status else "ended"


def _idle_runs(unbroken: Trial, pairs: list[Pair]) -> Iterator[str]:
    """A lone `Run` needs no note: the summary is about it."""
    names = {event.twin: event.name for event in unbroken.where("opened")}
    used = {event.twin for event in (*unbroken.where("resumed"), *unbroken.where("saved"))}
    for twin in sorted(used - {pair.first.event.twin for pair in pairs}) if len(names) > 1 else ():
        yield (
            f"{names[twin]} was not checked, since it was not saved twice by then. `resume` found no step there, "
            "as a check starts every Run empty."
        )
