"""Keep a second copy of a run up to date, without holding up its job."""

from __future__ import annotations

import os

from recordable.errors import CorruptError, MismatchError, StorageError, problem_of, storage_errors
from recordable.logs import held_warnings
from recordable.runs import unattended
from recordable.runs.copier import Copier
from recordable.runs.follower import Follower
from recordable.runs.history import History
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from stores import Location


class Mirror:
    """What the job calls. The copying is a `Copier`'s, on a `Follower`'s thread."""

    def __init__(
        self,
        source: Location,
        folder: Location,
        rules: Retention,
        reuses: bool,
        failures: unattended.Failures,
    ) -> None:
        self.folder, self._failures = folder, failures
        self._copier = Copier(History(source), History(folder), rules, reuses)
        self._follower = Follower(self._advance, self._warn_of)
        self._refusal: MismatchError | None = None
        self._is_refusal_known = False

    @property
    def known(self) -> History:
        """What was there at the last look."""
        return self._copier.mirror

    @property
    def held(self) -> int | None:
        """The step that is being copied."""
        return self._copier.held

    def resumed(self, local: History, mirror: History) -> None:
        """The job has taken over both places as they are here."""
        self._copier.take_over(local, mirror)
        self._refusal = None

    def send(self, step: Step) -> None:
        """Have the run's newest step copied, soon."""
        if self._follower.process != os.getpid():
            self._follower = Follower(self._advance, self._warn_of)
        self._copier.newest = step
        unattended.to_finish.add(self._finish_at_exit)
        self._follower.wake()

    def check(self) -> None:
        """Raise if the mirror has turned out to be another job's."""
        if self._refusal:
            self._is_refusal_known = True
            raise self._refusal

    def finish(self) -> None:
        """Wait until the newest step is there."""
        failure = self._follower.finish() if self._follower.process == os.getpid() else None
        unattended.to_finish.discard(self._finish_at_exit)
        if failure:
            raise StorageError(
                f"The mirror {self.folder} is behind: {_problem(failure)}",
                file=self.folder,
                remedy=f"The steps are in {self._copier.local.folder}. Close again, or use `recordable copy`.",
            ) from failure
        if not self._is_refusal_known:
            self.check()

    def _finish_at_exit(self) -> None:
        with self._failures.kept():
            self.finish()

    def _advance(self) -> bool:
        messages: list[str] = []
        try:
            with held_warnings(messages), storage_errors(f"copy to {self.folder}"):
                return self._refusal is None and self._copier.advance()
        except MismatchError as error:
            self._refusal, self._is_refusal_known = error, False
            return False
        finally:
            for message in messages:
                self._failures.warn(message)

    def _warn_of(self, error: Exception) -> None:
        self._failures.warn(f"The mirror {self.folder} is behind, and will be tried again: {_problem(error)}")


def _problem(error: Exception) -> str:
    return problem_of(error) if isinstance(error, StorageError | CorruptError) else repr(error)
