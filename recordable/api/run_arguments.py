"""Check the steps and metrics that a `Run` is given."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Mapping
from typing import Any, SupportsIndex

from recordable.format import strict_json
from recordable.runs.catalog import Which


def is_which(value: object) -> bool:
    return isinstance(value, str | SupportsIndex)


def which_step(which: Any) -> Which:
    return which if isinstance(which, str) and which in ("latest", "best") else step_number(which)  # type: ignore[return-value]


def step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(
            f"A step is a whole number (or, to read one, 'latest' or 'best'), not {reprlib.repr(step)}."
        ) from None
    if isinstance(step, bool) or not 0 <= number < 10**18:
        raise ValueError(f"A step is a whole number from 0 on, not {step!r}.")
    return number


def step_and_metrics(step: Any, metrics: Mapping[str, Any]) -> tuple[int, dict[str, float]]:
    return step_number(step), _metric_values(metrics)


def _metric_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`metrics` is a dict of numbers, not a {type(metrics).__name__}.")
    values = strict_json.to_plain(strict_json.from_plain(metrics, "metrics"))
    for name, value in values.items():
        if value is not None and not isinstance(value, int | float):
            raise TypeError(f"The metric {name!r} is a {type(value).__name__}, not a single number.")
    return {name: value + 0 for name, value in values.items() if value is not None}
