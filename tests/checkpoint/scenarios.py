"""The changes that a fault can interrupt, each with what must hold afterwards."""

import recordable
from recordable.format import layout
from tests.checkpoint.states import (
    USERS_FILES,
    add_users_files,
    assert_tidy,
    content,
    number_of,
    put,
    state,
    stored_number,
)


class FirstSave:
    old, users_files = None, ()

    def prepare(self, folder):
        pass

    def act(self, folder):
        recordable.save(state(2), folder)

    def check(self, folder):
        """Return the number of the state that is there, once the next save has been seen to tidy up."""
        found = stored_number(folder)
        assert found in (self.old, 2)
        recordable.save(state(3), folder)
        assert stored_number(folder) == 3
        assert_tidy(folder, self.users_files)
        return found


class Overwrite(FirstSave):
    old, users_files = 1, USERS_FILES

    def prepare(self, folder):
        recordable.save(state(1), folder)
        add_users_files(folder)


class Prune:
    """A step that takes over a file from the one before it, which is then removed."""

    old = 1

    def prepare(self, folder):
        recordable.Run(folder).save(1, state(1))
        put(folder / "train.log", b"mine")

    def act(self, folder):
        recordable.Run(folder, keep_last=1).save(2, state(2))

    def check(self, folder):
        run = recordable.Run(folder, keep_last=1)
        steps = run.steps()
        assert steps in ([1], [1, 2], [2])
        assert [number_of(run.load(step)) for step in steps] == steps
        run.save(steps[-1] + 1, state(3))
        assert stored_number(folder) == 3
        last = layout.step_name(steps[-1] + 1)
        assert [entry.name for entry in folder.list()] == [last, "train.log"]
        assert content(folder / "train.log") == b"mine"
        assert_tidy(folder / last)
        return steps[-1]


SCENARIOS = {"first save": FirstSave(), "overwrite": Overwrite(), "prune": Prune()}
