"""A fault at each operation of a store leaves the whole old or the whole new checkpoint."""

import warnings

import pytest

import recordable
from tests.checkpoint import injection
from tests.checkpoint.injection import APPLIES_TO, CHANGING, Crash, faulty, logged, without_locks
from tests.checkpoint.scenarios import SCENARIOS
from tests.checkpoint.states import THOROUGH


def points(operations, is_slow):
    """Each fault with each operation that it can strike."""
    every = [
        (fault, at)
        for fault, names in APPLIES_TO.items()
        for at, name in enumerate(operations)
        if name in names
    ]
    if THOROUGH:
        return every
    # A crash anywhere else leaves the same files as one after an operation that changes them.
    chosen = {injection.crash_before: set(), injection.crash_after: CHANGING}
    if is_slow:
        chosen = dict.fromkeys(APPLIES_TO, ()) | {
            injection.crash_after: CHANGING - {"make_folder"},
            injection.false_failure: {"publish"},
        }
    return [(fault, at) for fault, at in every if operations[at] in chosen.get(fault, APPLIES_TO[fault])]


def strike_everywhere(root, scenario, is_slow):
    scenario.prepare(root / "trial")
    folder, log = logged(root / "trial")
    scenario.act(folder)
    operations = [name for name, *_ in log]
    assert ("duplicate" in operations) == (scenario is SCENARIOS["prune"])
    outcomes = []
    for fault, at in points(operations, is_slow):
        folder = root / f"{fault.__name__}-{at}"
        scenario.prepare(folder)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Saved .* but older files remain")
                scenario.act(faulty(folder, fault, at))
            has_returned = True
        except (Crash, KeyboardInterrupt, recordable.StorageError):
            has_returned = False
        try:
            outcomes.append(scenario.check(folder))
            assert outcomes[-1] == 2 or not has_returned
        except Exception as error:
            error.add_note(f"After {fault.__name__} at operation {at}: {log[at][:2]}")
            raise
        folder.store.delete_tree(folder.path)
    assert set(outcomes) == {scenario.old, 2}
    print(f"{len(operations)} operations, {len(outcomes)} faults")


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_no_fault_loses_a_checkpoint_and_the_next_save_clears_up(place, scenario):
    strike_everywhere(place.location, SCENARIOS[scenario], is_slow=bool(place.options))


def test_the_same_holds_on_a_disk_without_locks(local_place):
    strike_everywhere(without_locks(local_place.location), SCENARIOS["overwrite"], is_slow=False)
