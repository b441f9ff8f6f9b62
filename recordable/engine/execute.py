"""The phases of a restore that follow the match: check, read, apply, and account for the rest."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from recordable.engine.accounting import Consumption, unaccounted
from recordable.engine.fill import fill
from recordable.engine.global_rng import generators_preserved
from recordable.engine.live import is_immutable, is_unchanged
from recordable.engine.match import TreeMatcher
from recordable.engine.overlaps import overwritten
from recordable.engine.plan import (
    Assemble,
    AsStored,
    Build,
    CopyInto,
    Entries,
    Keep,
    LoadState,
    Pending,
    Refill,
    Replace,
    TakeOver,
    Update,
    Value,
    values_in,
)
from recordable.engine.report import Findings, Outcome, Replacement
from recordable.errors import CorruptError, MismatchError, RecordableError, is_out_of_memory, problem_of
from recordable.format.nodes import PLAIN, is_plain, view_of
from recordable.format.records import follow
from recordable.format.scan import scan

PARTLY_FILLED = "The target is partly filled: restore it again before use."


@dataclass(frozen=True)
class CheckedPlan:
    """A plan for which all has been tried that can fail without a change to the target."""

    matcher: TreeMatcher
    copies: list[CopyInto]
    calls: list[tuple[Update, list[Any]]]
    """The updates in their order, with the objects that their values stand for."""
    consumption: Consumption
    replacements: list[Replacement]
    checks_the_rest: bool
    """Whether to check the files that nothing is read from, too."""


def check(matcher: TreeMatcher, *, checks_the_rest: bool) -> CheckedPlan:
    """For a plan that fits: build the new values, and see that the tensor files are there."""
    plan = matcher.plan
    values = list(values_in(plan.operations))
    copies = [each for each in plan.operations if isinstance(each, CopyInto)]
    updates = [each for each in plan.operations if isinstance(each, Update)]
    updates.sort(key=lambda each: each.turn)

    new = [each.node for each in values if isinstance(each, Build) and not is_plain(each.node)]
    built = matcher.bound.prepare(new)
    as_stored = [each.node for each in values if isinstance(each, AsStored)]
    as_stored += [each.node for each in copies if not each.node.array]
    matcher.stored.load(as_stored)
    whole = [each.node.array for each in copies if each.node.array and not each.box]
    matcher.context.checkpoint.files.find_all({chunk.file for array in whole for chunk in array.chunks})
    assembled: dict[Value, Any] = {}
    calls = [
        (each, [_resolve(value, matcher, assembled) for value in (each.live, *each.arguments)])
        for each in updates
    ]
    copied = {id(each.node) for each in copies}
    consumption = Consumption(
        nodes=built.nodes | scan(as_stored).nodes | copied,
        copied=copied,
        views={view: each for each in built.arrays if (view := view_of(each))},
        replaced={each.path: follow(each.node) for each in values if isinstance(each, Replace)},
        handed={id(each.live) for each in updates if isinstance(each, LoadState)},
        refilled={(id(each.node), id(each.live)) for each in updates if isinstance(each, Refill)},
    )
    replacements = [
        Replacement(each.path, each.old, _resolve(each, matcher, assembled))
        for each in reversed(values)
        if isinstance(each, Replace | TakeOver) and type(each.old) not in PLAIN
    ]
    return CheckedPlan(matcher, copies, calls, consumption, replacements, checks_the_rest)


def execute(checked: CheckedPlan) -> Outcome:
    """Change the target, and report what is still not as it was saved."""
    plan = checked.matcher.plan
    found = _apply(checked)
    with generators_preserved():  # Comparing runs the user's code, after the generators have been set.
        different = [*plan.different, *found.different, *unaccounted(checked.matcher, checked.consumption)]
        replaced = [*filter(_is_noticeable, checked.replacements), *found.replaced]
    context = checked.matcher.context
    note = step.settings if (step := context.checkpoint.manifest.run) else {}
    code = context.about_changed_code() if checked.matcher.scope.is_resume else ""
    return Outcome(
        plan.missing,
        plan.unexpected,
        different,
        replaced,
        plan.changed_defaults,
        note,
        code,
        plan.unused_weights,
    )


def _is_noticeable(replacement: Replacement) -> bool:
    """Numbers, strings and tuples are expected to be replaced, and an equal date or path is as good as the old."""
    _, old, new = replacement
    if old is new or isinstance(old, numbers.Number | str | tuple):
        return False
    return not (is_immutable(old) and is_unchanged(old, new))


def _apply(checked: CheckedPlan) -> Findings:
    """All reading comes first, so that damage is found before any container has changed."""
    try:
        fill(checked.copies, checked.matcher)
        if checked.checks_the_rest:
            checked.matcher.context.checkpoint.check_the_rest()
        found = _update(checked.calls)
        found.different += overwritten(checked.copies, checked.calls, checked.matcher)
        return found
    except CorruptError as error:
        remedy = " ".join(filter(None, (error.remedy, PARTLY_FILLED)))
        raise CorruptError(problem_of(error), file=error.file, remedy=remedy) from error
    except Exception as error:
        if isinstance(error, RecordableError | OSError) or is_out_of_memory(error):
            error.add_note(PARTLY_FILLED)
            raise
        problem = f"A live object refused its stored state: {error!r}."
        raise MismatchError(problem, remedy=PARTLY_FILLED) from error


def _update(calls: Iterable[tuple[Update, list[Any]]]) -> Findings:
    found = Findings()
    for update, arguments in calls:
        try:
            result = update.action(*arguments)
        except Exception as error:
            if not update.is_optional or is_out_of_memory(error):
                raise
            result = Findings(different=[update.path])
        if isinstance(result, Findings):
            found.different += result.different
            found.replaced += result.replaced
    return found


def _resolve(value: Any, matcher: TreeMatcher, assembled: dict[Value, Any]) -> Any:
    match value:
        case Keep():
            return value.live
        case TakeOver():
            return value.new
        case Build():
            return matcher.bound.decode(value.node)
        case AsStored():
            return matcher.stored.decode(value.node)
        case Entries():
            return {key: _resolve(each, matcher, assembled) for key, each in value.values.items()}
        case Pending():
            return _resolve(value.value, matcher, assembled)
        case Assemble():
            if value not in assembled:
                arguments = [_resolve(each, matcher, assembled) for each in value.arguments]
                assembled[value] = value.function(*arguments)
            return assembled[value]
    return value
