"""What the encoder may do at each point of its walk: leave values out, and start new records."""

from __future__ import annotations

import functools
from typing import NamedTuple, Self


class Gaps(NamedTuple):
    """What may be left out."""

    anything: bool = False
    code: bool = False
    is_caught: bool = False
    """Whether something around it would become a gap as a whole."""


class Leeway:
    """A context manager of its own, since `contextlib`'s would take a tenth of the time of a small object."""

    def __init__(self) -> None:
        self.gaps, self.splits_records = Gaps(), True
        self._outer: list[tuple[Gaps, bool]] = []

    def narrowed(self, allows_gaps: bool | None, allows_code_gaps: bool, splits_records: bool | None) -> Self:
        """Until the end of the `with` block that this is for. None changes nothing."""
        self._outer.append((self.gaps, self.splits_records))
        self.gaps = _narrowed(self.gaps, allows_gaps, allows_code_gaps)
        if splits_records is not None:
            self.splits_records = splits_records
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *failure: object) -> None:
        self.gaps, self.splits_records = self._outer.pop()


@functools.cache
def _narrowed(gaps: Gaps, anything: bool | None, code: bool) -> Gaps:
    if anything is None:
        return gaps._replace(code=gaps.code or (code and not gaps.is_caught))
    is_caught = gaps.is_caught or anything
    return Gaps(anything, code and not is_caught, is_caught)
