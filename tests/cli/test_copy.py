import itertools
import json

import pytest
import torch

import recordable
from recordable import copy
from recordable.format import layout
from recordable.tools import copy as copying
from stores.local import LocalStore
from tests.checkpoint.forging import Forgery
from tests.cli.commands import (
    SavesItself,
    cli,
    contents,
    experiment,
    files_in,
    flip_a_bit,
    go_back,
    make_run,
    manifest_of,
    open_run,
    put,
    save,
    small_state,
)
from tests.runs.parts import released_run
from tests.servers import Place


@pytest.fixture
def source(tmp_path):
    return Place(str(tmp_path / "source"))


def outcomes(*arguments, code=0):
    report = cli("copy", *arguments, "--json", code=code).json
    return {each["step"]: each["outcome"] for each in report["checkpoints"]}


def sequences(place):
    steps = layout.step_numbers(place.location.list())
    return {
        step: layout.committed_save((place.location / layout.step_name(step)).list()).number for step in steps
    }


def test_a_checkpoint_comes_back_from_a_round_trip_unchanged(source, place, tmp_path):
    save(state := experiment() | {"own": SavesItself()}, source, metadata={"a": 1})
    assert cli("copy", source, place).out.startswith("copied and verified")
    cli("copy", place, tmp_path / "back")
    assert recordable.inspect(tmp_path / "back") == recordable.inspect(source.url)
    assert torch.equal(recordable.load(tmp_path / "back")["own"].layer.weight, state["own"].layer.weight)
    assert cli("diff", source, tmp_path / "back").out == "No differences\n"


def test_two_services_each_get_their_own_options(gcs_place, s3_place):
    save(experiment(), gcs_place)
    cli("copy", gcs_place, s3_place)
    assert cli("diff", gcs_place, s3_place).out == "No differences\n"


def test_a_copied_run_has_the_same_history_and_resumes(source, place):
    make_run(source, [3.0, 0.1, 0.2])
    go_back(source, 10, 15, loss=2.0)
    cli("copy", source, place)
    assert cli("ls", place, "--json").json == cli("ls", source, "--json").json
    assert sequences(place) == sequences(source)
    with open_run(place) as run:
        assert run.resume(state := small_state()) == 15
        assert run.steps() == [10, 15]
    assert state["weights"][0] == -15


def test_a_rerun_skips_finished_steps_and_follows_the_source(source, place):
    make_run(source, [1, 2, 3])
    cli("copy", source, place)
    before = contents(place.location / "step-000010")
    go_back(source, 10, 20, loss=0)
    assert outcomes(source, place) == {10: "skipped", 30: "skipped", 20: "copied"}
    assert contents(place.location / "step-000010") == before
    assert cli("ls", place, "--json").json == cli("ls", source, "--json").json


@pytest.mark.parametrize("leftover", ["0000aaaa", "ffffffff"])
def test_a_killed_copy_shifts_no_sequence_number(source, place, leftover):
    make_run(source, [1, 2])
    put(place.location / f"step-000010/save-000001-{leftover}/part", b"x")
    cli("copy", source, place)
    assert sequences(place) == sequences(source)
    assert not files_in(place.location, "part")


def test_a_rerun_mends_a_step_that_lacks_a_file(source, place):
    make_run(source, [1, 2])
    cli("copy", source, place)
    file = files_in(place.location / "step-000010", ".safetensors")[0]
    file.store.delete(file.path)
    flip_a_bit(manifest_of(place.location / "step-000020"))
    assert outcomes(source, place) == {10: "copied", 20: "copied"}
    assert sequences(place) == sequences(source)
    cli("verify", place)


def test_recheck_mends_damage_that_sizes_do_not_show(source, place):
    make_run(source, [1, 2])
    cli("copy", source, place)
    flip_a_bit(files_in(place.location / "step-000010", ".safetensors")[0])
    assert outcomes(source, place, "--recheck") == {10: "copied", 20: "skipped"}
    cli("verify", place)


def test_a_step_that_the_job_prunes_meanwhile_is_passed_over(source, local_place):
    make_run(source, [1, 2, 3])
    steps = copying.copy(source.location, local_place.location)
    assert next(steps).outcome == "copied"
    cli("prune", source, "--keep-last", 1)
    assert [each.outcome for each in steps] == ["gone", "copied"]
    assert open_run(local_place).steps() == [10, 30]


def test_a_copy_that_is_interrupted_at_any_write_leaves_whole_steps_and_goes_on(
    source, tmp_path, monkeypatch
):
    make_run(source, [1, 2])
    expected, write = cli("ls", source, "--json").json, LocalStore.write
    for count in range(len(files_in(source.location)) - 2):
        target, writes = Place(str(tmp_path / str(count))), itertools.count()

        def write_until_killed(*arguments, writes=writes, count=count):
            if next(writes) >= count:
                raise OSError("killed")
            write(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "write", write_until_killed)
            patch.setattr(LocalStore, "delete_tree", lambda *_: None)  # A killed process tidies nothing.
            cli("copy", source, target, code=2)
        if open_run(target).steps():
            cli("verify", target)
        cli("copy", source, target)
        assert cli("ls", target, "--json").json == expected
        assert sequences(target) == sequences(source)
        assert len(files_in(target.location)) == len(files_in(source.location))


def test_damage_is_never_copied_but_the_sound_steps_are(source, place):
    make_run(source, [1, 2, 3])
    flip_a_bit(files_in(source.location / "step-000020", ".safetensors")[0])
    assert outcomes(source, place, code=1) == {10: "copied", 20: "damaged", 30: "copied"}
    assert not files_in(place.location / "step-000020")
    cli("verify", place)


def test_a_damaged_source_leaves_the_target_as_it_was(source, place):
    save(small_state(1), source)
    save(small_state(2), place)
    flip_a_bit(files_in(source.location, ".safetensors")[0])
    before = contents(place.location)
    assert "fails its checksum" in cli("copy", source, place, "--replace", code=1).err
    assert contents(place.location) == before


def test_a_copy_that_reads_back_wrong_is_not_committed(source, local_place, monkeypatch):
    save(small_state(), source)
    write = LocalStore.write
    monkeypatch.setattr(
        LocalStore, "write", lambda self, path, size, chunks: write(self, path, size, map(_zeroed, chunks))
    )
    assert "did not give back" in cli("copy", source, local_place, code=2).err
    assert not local_place.location.list()


def _zeroed(chunk):
    return memoryview(bytes(len(chunk)))


def test_another_checkpoint_is_overwritten_only_on_request(source, place):
    save(small_state(1), source)
    save([2], place)
    assert "--replace" in cli("copy", source, place, code=2).err
    assert outcomes(source, place, "--replace") == {None: "copied"}
    assert outcomes(source, place) == {None: "skipped"}
    assert recordable.load(place.url, storage_options=place.options)["weights"][0] == 1


@pytest.mark.parametrize("is_fork", [False, True])
def test_two_runs_are_never_mixed(source, local_place, is_fork):
    make_run(source, [1, 2])
    if is_fork:
        cli("copy", source, local_place)
    make_run(local_place, [5])
    before = contents(local_place.location)
    assert "different histories" in cli("copy", source, local_place, "--replace", code=2).err
    assert contents(local_place.location) == before


def test_a_target_that_has_fallen_far_behind_is_known_by_the_runs_id(source, local_place):
    make_run(source, [1])
    cli("copy", source, local_place)
    make_run(source, [2])
    cli("prune", source, "--keep-last", 1)
    assert outcomes(source, local_place) == {20: "copied"}
    assert open_run(local_place).steps() == [10, 20]


def test_a_fork_is_seen_although_the_source_has_pruned_its_start(source, local_place):
    make_run(source, [1])
    cli("copy", source, local_place)
    make_run(local_place, [5])
    make_run(source, [2, 3])
    cli("prune", source, "--keep-last", 1)
    assert "different histories" in cli("copy", source, local_place, "--replace", code=2).err


def test_a_target_with_no_id_and_no_step_in_common_takes_the_users_word(source, local_place):
    released_run(source.url)
    cli("copy", source, local_place)
    open_run(source, keep_last=1).save(5, small_state())
    assert "no step in common" in cli("copy", source, local_place, code=2).err
    assert outcomes(source, local_place, "--replace") == {5: "copied"}


def test_runs_checkpoints_and_parts_are_not_confused(source, local_place, tmp_path):
    make_run(source, [1])
    save(experiment(), local_place)
    assert "single checkpoint" in cli("copy", source, local_place, "--replace", code=2).err
    assert "steps of a Run" in cli("copy", local_place, source, "--replace", code=2).err
    assert (
        "only a part" in cli("copy", f"{local_place.url}/builtins.dict/model", tmp_path / "new", code=2).err
    )


def test_copying_onto_itself_changes_nothing(source):
    make_run(source, [1, 2])
    before = contents(source.location)
    assert outcomes(source, source, "--replace") == {10: "skipped", 20: "skipped"}
    assert contents(source.location) == before


def test_files_that_steps_share_take_no_more_room_in_the_copy(source, local_place):
    frozen = torch.nn.Linear(100, 100).requires_grad_(False)
    with open_run(source) as run:
        run.save(1, frozen)
        run.save(2, frozen)
    cli("copy", source, local_place)
    first, second = (
        file.local_path for file in files_in(local_place.location, "Linear/tensors-000.safetensors")
    )
    assert first.samefile(second)


def test_fields_of_a_later_release_are_kept_in_the_manifest(tmp_path):
    sound = Forgery.of({"a": 1})
    files = {path: info | {"parity": "00"} for path, info in sound.manifest["files"].items()}
    later = sound.manifest | {"scheme": {"kind": "xor"}, "files": files}
    cli("copy", sound.with_manifest(later).write(tmp_path / "source"), tmp_path / "copy")
    copied = json.loads(next((tmp_path / "copy").glob("manifest-*")).read_text())
    assert (copied["scheme"], copied["files"]) == ({"kind": "xor"}, files)


def test_the_function_copies_a_run_between_stores(source, place):
    make_run(source, [1, 2])
    assert copy(source.url, place.url, storage_options=(None, place.options)) is None
    assert outcomes(source, place) == {10: "skipped", 20: "skipped"}


def test_the_function_raises_for_a_damaged_step_after_copying_the_others(source, local_place):
    make_run(source, [1, 2, 3])
    flip_a_bit(files_in(source.location / "step-000020", ".safetensors")[0])
    with pytest.raises(recordable.CorruptError, match="Step 20 was not copied"):
        copy(source.url, local_place.url)
    assert open_run(local_place).steps() == [10, 30]


def test_the_function_names_its_own_keyword_in_a_refusal(source, local_place):
    save(experiment(0), source)
    save(experiment(1), local_place)
    with pytest.raises(recordable.MismatchError, match="replace=True"):
        copy(source.url, local_place.url)
    with pytest.raises(TypeError, match="True or False"):
        copy(source.url, local_place.url, replace="no")
    copy(source.url, local_place.url, replace=True)
    cli("diff", source, local_place)
