"""What to tell a user whose checkpoint does not fit the target."""

from __future__ import annotations

from recordable.api.levels import Guess, guess_level, has_weights, named_entries
from recordable.api.notice import Places
from recordable.engine.codec import MISSING, UNEXPECTED
from recordable.engine.live import is_module, reachable
from recordable.engine.match import TreeMatcher
from recordable.engine.plan import RestorePlan
from recordable.errors import MismatchError
from recordable.paths import Selector, TreePath, show

_FEW_LINES = 4


def check_fit(matcher: TreeMatcher, at: Selector | None, *, is_renamed: bool) -> None:
    """Raise for all mismatches at once. If there is none, note in the plan what the warning needs."""
    plan = matcher.plan
    problems = list(plan.problems)
    if matcher.scope.is_strict:
        problems += [(path, MISSING) for path in plan.missing]
        problems += [(path, UNEXPECTED) for path in plan.unexpected]
    if not problems:
        plan.unused_weights = _unused_weights(matcher)
        return
    lines = list(dict.fromkeys(f"  {show(path)}: {problem}\n" for path, problem in problems))
    guess = None if is_renamed else guess_level(matcher)  # `at` would need the paths from before.
    if guess and guess.is_exact and len(lines) > _FEW_LINES:
        lines[_FEW_LINES - 1 :] = [f"  and {len(lines) - _FEW_LINES + 1} more\n"]
    raise MismatchError(
        "The checkpoint does not fit the target, which is unchanged:\n" + "".join(lines),
        path=show(problems[0][0]),
        remedy=_advice(guess, at.parts if at else (), matcher.scope.is_resume) if guess else _remedy(plan),
    )


def _remedy(plan: RestorePlan) -> str:
    if any(not path for path, _ in plan.problems):
        return "Pass the kind of object that was saved, or name a part of the checkpoint with `at`."
    if plan.problems:
        return "Build the target as it was saved, or leave these parts out with `exclude`."
    renaming = "Map changed names with `rename`. " if plan.missing and plan.unexpected else ""
    return f"{renaming}Choose parts with `only` or `exclude`; strict=False allows missing and extra names."


def _advice(guess: Guess, start: TreePath, is_resume: bool) -> str:
    if guess.is_in_target:
        entries = " or ".join(map(_spelled, guess.paths))
        return f"The checkpoint fits the target's entry {entries}, so pass that by itself."
    fix = "give `resume` the whole state, or call `restore` with" if is_resume else "pass"
    keywords = " or ".join(f"at={_spelled((*start, *path))}" for path in guess.paths)
    fits = "fits" if guess.is_exact else "partly fits"
    return f"The target {fits} one entry of the checkpoint, so {fix} {keywords}."


def _spelled(path: TreePath) -> str:
    return repr(show(path) if all(isinstance(key, str) and "/" not in key for key in path) else path)


def _unused_weights(matcher: TreeMatcher) -> list[TreePath]:
    """`strict=False` is for a few names that differ, and must not hide that all do."""
    plan = matcher.plan
    if not (plan.missing and plan.unexpected and _misses_every_parameter(matcher)):
        return []
    stored, tops = named_entries(plan.roots[0].node), {path[:1] for path in plan.unexpected}
    weightless = {(key,) for key, node in stored.items() if (key,) in tops and not has_weights(node)}
    return [path for path in plan.unexpected if path[:1] not in weightless]


def _misses_every_parameter(matcher: TreeMatcher) -> bool:
    """Besides those that the selectors leave out."""
    target, paired = matcher.plan.roots[0].live, {id(each.live) for each in matcher.plan.matches.values()}
    places = Places(target)
    missing = [places.along(path)[-1] for path in matcher.plan.missing]
    missed = {id(each) for each in (*missing, *_parameters_in(missing))}
    wanted = [
        each for each in _parameters_in(target) if id(each) in paired or not matcher.is_spoken_for(each)
    ]
    return bool(wanted) and missed.issuperset(map(id, wanted))


def _parameters_in(value: object) -> list[object]:
    return [each for module in filter(is_module, reachable(value)) for each in module.parameters()]
