"""Give the `state_dict`s of optimizers and schedulers the form that their own `load_state_dict` expects."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from recordable.format import strict_json
from recordable.logs import listed
from recordable.paths import TreePath, show
from recordable.tools.convert.source import Source

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def mend_optimizer(state: Any, place: str, source: Source) -> None:
    """Where it is keyed by parameter names, make them `param_names` too, by which `restore` finds each one."""
    if not _is_optimizer(state):
        return
    for group in state["param_groups"]:
        if group["params"] and strict_json.conforms(group["params"], [str]):
            group["param_names"] = list(group["params"])
    if state.get("state") and not any("param_names" in group for group in state["param_groups"]):
        source.notes.append(
            f"The state of {place} has no parameter names, so it is restored by position: build the optimizer "
            "over the same parameters in the same order."
        )


def mend_flattened(state: dict[str, Any], source: Source) -> None:
    """torch.distributed.checkpoint turns every key into text and drops empty dicts, as it loads into live ones."""
    doubtful = []
    for path, each in _dicts(state):
        if _is_optimizer(each):
            keys = {str(key): key for group in each["param_groups"] for key in group["params"]}
            each["state"] = {keys.get(key, key): value for key, value in each.get("state", {}).items()}
            mend_optimizer(each, show(path), source)
        elif {"last_epoch", "base_lrs"} <= each.keys():
            _mend_scheduler(each)
        elif any(isinstance(key, str) and _NUMBER.fullmatch(key) for key in each):
            doubtful.append(show(path))
    if doubtful:
        source.notes.append(f"The keys of {listed(doubtful)} are stored as text, and may have been numbers.")


def _is_optimizer(state: Any) -> bool:
    return isinstance(state, dict) and strict_json.conforms(state.get("param_groups"), [{"params": list}])


def _mend_scheduler(state: dict[str, Any]) -> None:
    milestones = state.get("milestones")  # `MultiStepLR` would never reach one that is text.
    if type(milestones) is dict and all(map(_NUMBER.fullmatch, milestones)):
        state["milestones"] = Counter({json.loads(key): count for key, count in milestones.items()})
    # Only a `LambdaLR` has no settings but its functions. Each `partial`, as of transformers, was an empty dict.
    if {key for key in state if not key.startswith("_")} <= {"last_epoch", "base_lrs", "verbose"}:
        state["lr_lambdas"] = [{} for _ in state["base_lrs"]]


def _dicts(value: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, dict[Any, Any]]]:
    """Each comes before its entries, which may be changed meanwhile."""
    if type(value) is dict:
        yield path, value
    if type(value) in (dict, list):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _dicts(item, (*path, key))
