"""Any sequence of saves, crashes, loads and prunes, with the debris of one fault meeting the next."""

import tempfile
import uuid
import warnings

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import recordable
from recordable.format import layout
from stores import locate
from tests.checkpoint import injection
from tests.checkpoint.injection import Crash, faulty, without_locks
from tests.checkpoint.states import (
    THOROUGH,
    USERS_FILES,
    add_users_files,
    assert_tidy,
    number_of,
    state,
    stored_number,
)

FAULTS = st.sampled_from(
    [injection.crash_before, injection.crash_within, injection.failure, injection.full_disk]
)
MOMENTS = st.sampled_from(range(70))


def survives(action):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Saved .* but older files remain")
            action()
    except (Crash, recordable.StorageError):
        return False
    return True


class Saves(RuleBasedStateMachine):
    """`stored` is the number of the state that must be there."""

    @initialize(on_disk=st.booleans())
    def choose_store(self, on_disk):
        self.root = locate(tempfile.mkdtemp() if on_disk else f"memory://{uuid.uuid4().hex}")
        self.folder, self.count, self.stored = self.root / "exp", 0, None
        add_users_files(self.folder)

    def teardown(self):
        if hasattr(self, "root"):
            self.root.store.delete_tree(self.root.path)

    def write(self, folder):
        recordable.save(state(self.count), folder, replace=True)

    def assert_no_debris(self):
        assert_tidy(self.folder, USERS_FILES)

    @rule(locks=st.booleans())
    def save(self, locks):
        self.stored = self.count = self.count + 1
        self.write(self.folder if locks else without_locks(self.folder))
        self.assert_no_debris()

    @rule(fault=FAULTS, at=MOMENTS, locks=st.booleans())
    def save_with_a_fault(self, fault, at, locks):
        self.count += 1
        folder = faulty(self.folder if locks else without_locks(self.folder), fault, at)
        if survives(lambda: self.write(folder)) or stored_number(self.folder) == self.count:
            self.stored = self.count

    @invariant()
    def the_last_commit_loads(self):
        assert stored_number(self.folder) == self.stored


class Steps(Saves):
    def write(self, folder):
        recordable.Run(folder, keep_last=2).save(self.count, state(self.count))

    def assert_no_debris(self):
        steps = recordable.Run(self.folder).steps()
        assert len(steps) <= 2 and layout.step_numbers(self.folder.list()) == steps

    @invariant()
    def every_listed_step_loads(self):
        run = recordable.Run(self.folder)
        assert [number_of(run.load(step)) for step in run.steps()] == run.steps()


@pytest.mark.parametrize("machine", [Saves, Steps])
@pytest.mark.slow
def test_no_sequence_of_faults_loses_the_last_commit(machine):
    effort = settings(
        max_examples=200 if THOROUGH else 15,
        stateful_step_count=15,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=effort)
