"""What live objects hold, for a caller that asks this of many objects which may have much in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recordable.engine.live import held_by, is_state, is_trained
from recordable.format.leads import Leads
from recordable.format.nodes import PLAIN


def holders_of(test: Callable[[Any], bool], *, enters_state: bool = False) -> Callable[[object], bool]:
    """Return a function that tells whether a value is or holds something that passes the test.

    It remembers all that it has seen, so the objects must not change while it is in use.
    """
    leads = Leads(lambda value: None if test(value) else held_by(value, enters_state=enters_state))
    return lambda value: type(value) not in PLAIN and leads(value)


class Holdings:
    """The questions that a restore asks about its target, each for one value and all that it reaches."""

    def __init__(self) -> None:
        self._state, self._trained = holders_of(is_state), holders_of(is_trained)
        self._stateful = holders_of(lambda value: is_state(value, counts_arrays=False))

    def state(self, value: object) -> bool:
        """A tensor or an array, or a module, an optimizer or the like."""
        return self._state(value)

    def stateful(self, value: object) -> bool:
        """The same without tensors and arrays."""
        return self._stateful(value)

    def trained(self, value: object) -> bool:
        return self._trained(value)

    def weights(self, value: object) -> bool:
        """A module, an optimizer or a parameter, as opposed to tensors that are mere data."""
        return self._stateful(value) or self._trained(value)
