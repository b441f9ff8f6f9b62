import pytest

from recordable.checkpoint.commit import Transaction
from recordable.runs import prune as pruning
from recordable.runs.overview import history_of
from recordable.runs.retention import Retention
from tests.cli.commands import (
    cli,
    contents,
    files_in,
    flip_a_bit,
    go_back,
    make_run,
    open_run,
    put,
    small_state,
)


def test_prune_keeps_the_union_of_its_rules(place):
    make_run(place, [5, 1, 5, 5, 5])
    result = cli("prune", place, "--keep-last", 1, "--keep-best", 1, "--keep-every", 30)
    assert result.out == "Removed steps 10, 40\nKept steps 20, 30, 50\n"
    assert open_run(place).steps() == [20, 30, 50]
    assert not files_in(place.location / "step-000010")


def test_a_dry_run_tells_the_same_and_changes_nothing(place):
    make_run(place, [1, 2])
    put(place.location / "step-000015/save-000002-abcd/part", b"x")
    before = contents(place.location)
    told = cli("prune", place, "--keep-last", 1, "--dry-run", "--json").json
    assert contents(place.location) == before
    assert told == {"dry_run": True, "removed": [10], "cleared": [15], "kept": [20], "spared": []}
    assert cli("prune", place, "--keep-last", 1, "--json").json == told | {"dry_run": False}


def test_with_no_rule_only_attempts_that_a_later_save_passed_go(place):
    make_run(place, [1, 2])
    dead = ["step-000015/save-000002-abcd/part", "step-000020/save-000001-abcd/part"]
    live = ["step-000020/save-000003-abcd/part", "step-000030/save-000003-abcd/part"]
    for name in (*dead, *live, notes := "step-000015/notes/part"):
        put(place.location / name, b"x")
    assert cli("prune", place).line("may still be writing").endswith("step 30")
    assert {*files_in(place.location, "part")} == {place.location / name for name in (*live, notes)}
    assert open_run(place).steps() == [10, 20]


def test_the_latest_step_stays_whatever_the_rules(local_place):
    make_run(local_place, [1, 2, 3])
    go_back(local_place, 10, 15, loss=9)
    cli("prune", local_place, "--keep-every", 1000)
    assert open_run(local_place).steps() == [15]


def test_a_save_in_progress_survives_pruning(place, monkeypatch):
    """The job has gone back, so the step that it is writing anew is one that pruning removes."""
    make_run(place, [1, 2, 3])
    commit = Transaction.commit

    def prune_first(*arguments):
        assert cli("prune", place, "--keep-last", 1, "--json").json["removed"] == [10, 20]
        return commit(*arguments)

    monkeypatch.setattr(Transaction, "commit", prune_first)
    go_back(place, 10, 20, loss=0)
    assert open_run(place).load()["weights"][0] == -20
    cli("verify", place)


def test_a_step_that_is_saved_anew_after_the_plan_stays(place):
    make_run(place, [1, 2, 3])
    history = history_of(place.location)
    plan = pruning.plan_pruning(history, Retention(keep_last=1))
    go_back(place, 10, 20, loss=0)
    pruning.prune(history, plan)
    assert open_run(place).load()["weights"][0] == -20


def test_nothing_goes_while_the_latest_step_is_damaged(place):
    make_run(place, [1, 2])
    flip_a_bit(files_in(place.location / "step-000020", ".safetensors")[0])
    assert "Nothing was removed" in cli("prune", place, "--keep-last", 1, code=1).err
    assert open_run(place).resume(small_state(), step=10) == 10


@pytest.mark.parametrize(
    "options",
    [
        ["--keep-best", 1, "--metric", "los", "--mode", "min"],
        ["--keep-best", 1, "--metric", "other"],
        ["--keep-last", 1, "--metric", "loss"],
        ["--keep-last", 0],
    ],
)
def test_a_mistaken_rule_removes_nothing(local_place, options):
    make_run(local_place, [1, 2])
    assert cli("prune", local_place, *options, code=2).err
    assert open_run(local_place).steps() == [10, 20]


def test_abandoned_attempts_are_cleared_although_another_step_is_lost(local_place):
    folder = local_place.location.local_path
    make_run(local_place, [1, 2, 3])
    (attempt := folder / "step-000030/save-000002-deadbeef").mkdir()
    (attempt / "part").write_bytes(b"x")
    next((folder / "step-000010").glob("manifest-*")).unlink()
    cli("prune", local_place)
    assert not attempt.exists()
