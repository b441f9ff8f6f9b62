"""Keep a second copy of a run up to date, without holding up its job."""

from __future__ import annotations

import os

from recordable.errors import CorruptError, MismatchError, StorageError, problem_of, storage_errors
from recordable.logs import held_warnings
from recordable.runs import unattended
from recordable.runs.copier import Copier, Order
from recordable.runs.follower import Follower
from recordable.runs.history import History
from recordable.runs.retention import Retention
from stores import Location


class Mirror:
    """What the job calls. The copying is a `Copier`'s, on a `Follower`'s thread."""

    def __init__(
        self, folder: Location, rules: Retention, reuses: bool, failures: unattended.Failures
    ) -> None:
        self.folder, self._failures = folder, failures
        self._copier = Copier(History(folder), rules, reuses)
        self._followers: dict[int, Follower] = {}
        """By process, since a thread does not survive a fork."""
        self._refusal: MismatchError | None = None
        self._is_refusal_known = False
        self._resumes = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_followers": {}}

    @property
    def known(self) -> History | None:
        """What was there at the last look, if this is the process that copies."""
        return self._copier.mirror if self._copier.order else None

    @property
    def held(self) -> int | None:
        """The step that is being copied."""
        return self._copier.held

    def resumed(self, mirror: History) -> None:
        """The job has taken over the mirror as it is here."""
        self._copier.take_over(mirror)
        self._resumes += 1
        self._refusal = None

    def send(self, order: Order) -> None:
        """Have it carried out soon, in place of the last one."""
        self._copier.order, self._copier.is_hurried = order, False
        unattended.to_finish.add(self._finish_at_exit)
        self._followers.setdefault(os.getpid(), Follower(self._advance, self._warn_of)).wake()

    def check(self) -> None:
        """Raise if the mirror has turned out to be another job's."""
        if self._refusal:
            self._is_refusal_known = True
            raise self._refusal

    def finish(self) -> None:
        """Wait until the newest step is there."""
        follower, self._copier.is_hurried = self._followers.get(os.getpid()), True
        failure = follower.finish() if follower else None
        unattended.to_finish.discard(self._finish_at_exit)
        if failure:
            raise StorageError(
                f"The mirror {self.folder} is behind: {_problem(failure)}",
                file=self.folder,
                remedy="The steps are still in the run's own folder. Close again, or use `recordable copy`.",
            ) from failure
        if not self._is_refusal_known:
            self.check()

    def _finish_at_exit(self) -> None:
        with self._failures.kept():
            self.finish()

    def _advance(self) -> bool:
        messages: list[str] = []
        resumes = self._resumes
        try:
            with held_warnings(messages), storage_errors(f"copy to {self.folder}"):
                return self._refusal is None and self._copier.advance()
        except MismatchError as error:
            if resumes != self._resumes:  # The job has taken the mirror over meanwhile.
                return True
            self._refusal, self._is_refusal_known = error, False
            return False
        finally:
            for message in messages:
                self._failures.warn(message)

    def _warn_of(self, error: Exception) -> None:
        self._failures.warn(f"The mirror {self.folder} is behind, and will be tried again: {_problem(error)}")


def _problem(error: Exception) -> str:
    return problem_of(error) if isinstance(error, StorageError | CorruptError) else repr(error)
