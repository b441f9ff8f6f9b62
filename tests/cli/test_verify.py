import pytest

import recordable
from tests.cli.commands import cli, experiment, files_in, flip_a_bit, make_run, manifest_of, put, save


def test_a_sound_checkpoint_passes(place):
    save(experiment(), place)
    description = recordable.inspect(place.url, storage_options=place.options)
    assert cli("verify", place).out.startswith("sound")
    assert cli("verify", place, "--json").json == {
        "sound": True,
        "checkpoints": [
            {"step": None, "files": len(description.files), "size": description.size, "faults": []}
        ],
    }


def test_every_damaged_file_is_listed(place):
    save(experiment(), place)
    flipped, short, missing, *sound = files_in(place.location, ".safetensors") + files_in(
        place.location, "record.json"
    )
    flip_a_bit(flipped)
    put(short, b"too short")
    missing.store.delete(missing.path)
    (report,) = cli("verify", place, "--json", code=1).json["checkpoints"]
    assert sorted(fault.split()[0].rpartition("builtins.dict")[2] for fault in report["faults"]) == sorted(
        file.path.rpartition("builtins.dict")[2] for file in (flipped, short, missing)
    )
    text = cli("verify", place, code=1).out
    assert all(phrase in text for phrase in ("fails its checksum", "bytes instead of", "is missing"))
    with pytest.raises(recordable.CorruptError) as raised:
        recordable.verify(place.url, storage_options=place.options)
    assert len(str(raised.value).splitlines()) == 3
    assert not any(str(file) in str(raised.value) for file in sound)


def test_all_steps_of_a_run_are_checked(place):
    make_run(place, [1, 2, 3])
    flip_a_bit(files_in(place.location / "step-000010", ".safetensors")[0])
    flip_a_bit(manifest_of(place.location / "step-000020"))
    report = cli("verify", place, "--json", code=1).json
    assert [(each["step"], len(each["faults"])) for each in report["checkpoints"]] == [
        (10, 1),
        (20, 1),
        (30, 0),
    ]


def test_a_step_that_lost_its_manifest_is_damage(local_place):
    make_run(local_place, [1, 2])
    manifest_of(local_place.location / "step-000010").local_path.unlink()
    assert cli("verify", local_place, code=1).line("step 10") == "step 10: damaged"


def test_a_run_without_a_finished_step_does_not_pass(local_place):
    put(local_place.location / "step-000010/save-000001-abcd/part", b"x")
    assert "no finished step" in cli("verify", local_place, code=2).err
