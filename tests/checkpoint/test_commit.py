"""The commit protocol, with another process cutting in between any two operations."""

import errno
import shutil

import pytest

import recordable
from recordable.checkpoint import cleanup, commit
from recordable.format import layout
from stores import Location
from tests.checkpoint.injection import Crash, faulty, full_disk, logged, watched, without_locks
from tests.checkpoint.states import (
    USERS_FILES,
    TwoFiles,
    add_users_files,
    assert_tidy,
    number_of,
    state,
    stored_number,
)


@pytest.fixture(params=["disk", "disk without locks", "memory"])
def root(request):
    location = request.getfixturevalue(
        "memory_place" if request.param == "memory" else "local_place"
    ).location
    return without_locks(location) if "without" in request.param else location


def save(number, folder):
    recordable.save(state(number) | {"own": TwoFiles(number, number)}, folder)


def cut_in(folder, at, other):
    """The folder, on which `other` runs just before the operation of that number."""
    count = -1

    def around(name, call, arguments):
        nonlocal count
        if (count := count + 1) == at:
            other()
        return call(*arguments)

    return watched(folder, around)


def before(folder, operation, other):
    def around(name, call, arguments):
        if name == operation:
            other()
        return call(*arguments)

    return watched(folder, around)


def crash():
    raise Crash


def operations(action, folder):
    folder, log = logged(folder)
    action(folder)
    return [name for name, *_ in log]


@pytest.mark.parametrize("keywords", [{}, {"mmap": True}], ids=["read", "mapped"])
def test_a_reader_that_a_save_overtakes_at_any_point_gets_a_whole_checkpoint(root, keywords):
    save(1, root)
    found = set()
    for at in range(len(operations(lambda folder: recordable.load(folder, **keywords), root))):
        save(1, root)
        found.add(stored_number(cut_in(root, at, lambda: save(3, root)), **keywords))
    assert 3 in found and found <= {1, 3}


def test_a_users_load_that_a_save_overtakes_is_called_again(local_place, monkeypatch):
    recordable.save(TwoFiles(1, 1), folder := local_place.location)

    def load(cls, restore_dir):
        first = int((restore_dir / "first").read_text())
        if first == 1:
            recordable.save(TwoFiles(2, 2), folder)
        return cls(first, int((restore_dir / "second").read_text()))

    monkeypatch.setattr(TwoFiles, "load", classmethod(load))
    assert recordable.load(folder) == TwoFiles(2, 2)


def test_a_users_load_whose_folder_is_moved_up_under_it_is_called_again(local_place, monkeypatch):
    recordable.save(TwoFiles(1, 1), without_locks(folder := local_place.location))
    staging = folder / layout.committed_save(folder.list()).staging

    def load(cls, restore_dir):
        if staging.list():
            cleanup.move_up(staging, folder)
        return cls(*(int((restore_dir / name).exists()) for name in ("first", "second")))

    monkeypatch.setattr(TwoFiles, "load", classmethod(load))
    assert recordable.load(folder) == TwoFiles(1, 1)


def test_a_reader_of_a_run_whose_step_is_pruned_at_any_point_gets_the_next(root):
    run = recordable.Run(root, keep_last=1)
    run.save(0, state(0))
    for step in range(len(operations(recordable.load, root))):
        overtaken = cut_in(root, step, lambda step=step: run.save(step + 1, state(step + 1)))
        assert stored_number(overtaken) in (step, step + 1)


def test_a_reader_at_any_point_of_a_save_gets_a_whole_checkpoint(root):
    save(1, root)
    found = []

    def around(name, call, arguments):
        found.append(stored_number(without_locks(root)))  # On this thread, it cannot wait for the writer.
        return call(*arguments)

    save(2, watched(root, around))
    assert found == sorted(found) and set(found) == {1, 2}


@pytest.mark.slow
def test_a_writer_that_another_overtakes_at_any_point_spoils_nothing(root):
    save(1, root)
    add_users_files(root)
    names = operations(lambda folder: save(2, folder), root)
    with root.store.lock(root.path) as locked:
        points = names.index("lock") + 1 if locked else len(names)
    # Until the first writer has left a trace, both take the same number, and their random ids decide.
    first_trace = names.index("make_folder" if root.local_path else "write")
    for at in range(points):
        save(1, root)
        save(2, cut_in(root, at, lambda: save(3, root)))
        assert stored_number(root) in ((2, 3) if at <= first_trace else (3,))
        save(4, root)
        assert_tidy(root, USERS_FILES)


def test_a_save_whose_files_were_deleted_under_it_fails_and_keeps_the_old_checkpoint(local_place):
    save(1, folder := local_place.location)

    def make_room():
        for staging in folder.local_path.glob("save-*"):
            shutil.rmtree(staging)

    with pytest.raises(recordable.StorageError, match="removed or changed during the save"):
        save(2, before(folder, "lock", make_room))
    assert stored_number(folder) == 1


def test_a_full_disk_is_named_and_gets_its_room_back(local_place):
    save(1, folder := local_place.location)
    names = operations(lambda folder: save(1, folder), folder)
    for at in (names.index("write") + 1, names.index("publish")):
        with pytest.raises(recordable.StorageError, match="No space left") as raised:
            save(2, faulty(folder, full_disk, at))
        assert raised.value.errno == errno.ENOSPC and stored_number(folder) == 1
        assert_tidy(folder)


def test_a_half_written_step_is_not_the_latest_and_can_be_saved_again(place):
    recordable.Run(folder := place.location).save(10, state(10))
    with pytest.raises(Crash):
        recordable.Run(before(folder, "publish", crash)).save(20, state(20))
    assert (folder / layout.step_name(20)).list()
    run = recordable.Run(folder)
    assert run.steps() == [10] and run.resume(live := state(0)) == number_of(live) == 10
    run.save(20, state(20))
    assert stored_number(folder) == 20
    assert_tidy(folder / layout.step_name(20))


def test_a_checkpoint_of_another_class_is_replaced_only_on_request(root):
    save(1, root)
    with pytest.raises(recordable.MismatchError, match="replace=True"):
        recordable.save([1], root)
    assert stored_number(root) == 1
    recordable.save([1], root, replace=True)
    assert recordable.load(root) == [1]
    assert_tidy(root)


def test_removing_a_checkpoint_spares_the_users_files_and_a_later_save(root):
    save(1, root)
    add_users_files(root)
    save(2, root)
    commit.remove(root, up_to=1)
    assert stored_number(root) == 2
    commit.remove(root)
    assert {entry.name for entry in root.walk() if not entry.is_folder} == set(USERS_FILES)


def test_removing_a_link_to_a_checkpoint_removes_just_the_link(tmp_path, local_place):
    save(1, folder := local_place.location)
    (tmp_path / "link").symlink_to(folder.path)
    commit.remove(Location(folder.store, str(tmp_path / "link")))
    assert stored_number(folder) == 1 and not (tmp_path / "link").is_symlink()
