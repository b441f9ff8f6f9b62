"""The hooks, as they work in a process that is being checked.

What needs torch is imported late, since the command may also call `recordable ls` and the like.
"""

from __future__ import annotations

from typing import Literal

from recordable.check.events import Event, send
from recordable.check.scratch import Scratch
from stores import Location


class Probe:
    def __init__(self, scratch: str, address: str) -> None:
        self.scratch, self._address = Scratch(scratch), address

    def destination(self, location: Location) -> Location:
        twin = self.scratch.twin(location)
        if twin != location:
            send(Event("wrote", str(location), twin.path), self._address)
        return twin

    def source(self, location: Location) -> Location:
        if not self.scratch.is_written(location):
            return self.scratch.real(location)
        twin = self.scratch.twin(location)
        send(Event("read", str(location), twin.path), self._address)
        return twin

    def run_folder(self, location: Location) -> Location:
        from recordable.check.fingerprints import watched_updates

        watched_updates()
        twin = self.scratch.add_run(location)
        send(Event("opened", str(location), twin.path), self._address)
        return twin

    def report(
        self, action: Literal["resumed", "saved"], folder: Location, step: int | None, state: object
    ) -> None:
        from recordable.check.census import census, epoch_counters
        from recordable.check.fingerprints import watched_updates

        name, updates = self.scratch.name(folder), watched_updates().count
        send(Event(action, name, folder.path, step, census(state), updates, epoch_counters()), self._address)
