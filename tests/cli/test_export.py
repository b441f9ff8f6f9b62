import json
import os

import pytest
import safetensors.torch
import torch
from torch import nn

import recordable
from recordable import export
from recordable.outline import elements
from recordable.tools.export import folder
from stores import locate
from tests import processes
from tests.cli.commands import SavesItself, Tied, cli, contents, experiment, files_in, flip_a_bit, put, save
from tests.codecs.subclasses import slotted
from tests.servers import Place


class HidesItsBody(Tied):
    def state_dict(self, *arguments, **keywords):
        return {
            name: each
            for name, each in super().state_dict(*arguments, **keywords).items()
            if "0.bias" not in name
        }


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"a": 1}


@pytest.fixture
def exported(tmp_path):
    def export(obj, *options):
        recordable.save(obj, tmp_path / "exp")
        cli("export", tmp_path / "exp", tmp_path / "out.safetensors", *options)
        return safetensors.torch.load_file(tmp_path / "out.safetensors")

    return export


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def test_load_state_dict_accepts_the_export_with_its_tied_weights(place, tmp_path):
    save(state := experiment(), place)
    report = cli("export", place, out := tmp_path / "out.safetensors", "--at", "model", "--json").json
    fresh = Tied()
    fresh.load_state_dict(safetensors.torch.load_file(out))
    assert_same(fresh.state_dict(), state["model"].state_dict())
    assert report == {"tensors": len(fresh.state_dict()), "size": out.stat().st_size}


def test_the_export_can_go_to_a_bucket(gcs_place, tmp_path):
    recordable.save(model := Tied(), tmp_path / "exp")
    size = cli("export", tmp_path / "exp", gcs_place, "--json").json["size"]
    assert_same(safetensors.torch.load(bytes(gcs_place.location.read_bytes(size))), model.state_dict())


@pytest.mark.parametrize("kind", [Tied, HidesItsBody])
@pytest.mark.parametrize("at", ["body", "body/0", "head"])
def test_a_submodule_is_exported_under_its_own_names(exported, kind, at):
    model = kind()
    expected = model.get_submodule(at.replace("/", ".")).state_dict()
    assert_same(exported({"model": model}, "--at", f"model/{at}"), expected)


@pytest.mark.parametrize("at", ["", "0", "0/layer"])
def test_a_module_that_saved_itself_is_loaded_for_the_export(exported, at):
    model = nn.Sequential(SavesItself(), nn.Linear(2, 2))
    assert_same(exported(model, "--at", at), model.get_submodule(at.replace("/", ".")).state_dict())


def test_a_gap_is_no_obstacle(exported):
    model = Tied()
    model.activation = lambda x: x
    with pytest.warns(UserWarning, match="activation"):
        assert_same(exported(model), model.state_dict())


def test_views_and_mixed_dtypes_come_out_as_plain_tensors(exported):
    base = torch.arange(24.0).view(2, 3, 4)
    weights = {"odd": torch.ones(3, dtype=torch.int8), "base": base, "view": base[:, 1:, ::2], "row": base[1]}
    weights |= {
        "turned": torch.randn(3, 5).bfloat16().T,
        "scalar": torch.tensor(2),
        "none": torch.zeros(0, 3),
    }
    assert_same(exported(weights), weights)


def test_what_safetensors_cannot_hold_is_refused(tmp_path):
    recordable.save(
        {"extra": WithExtraState(2, 2), "wide": {"w": torch.zeros(2, dtype=torch.complex128)}},
        tmp_path / "exp",
    )
    assert "_extra_state" in cli("export", tmp_path / "exp", tmp_path / "out", "--at", "extra", code=2).err
    assert "complex128" in cli("export", tmp_path / "exp", tmp_path / "out", "--at", "wide", code=2).err
    assert not (tmp_path / "out").exists()


def test_a_wrong_place_lists_the_choices(local_place, tmp_path):
    save(experiment(), local_place)
    assert "--at: model" in cli("export", local_place, tmp_path / "out", code=2).err
    assert "--at: model" in cli("export", local_place, tmp_path / "out", "--at", "optimizer", code=2).err
    assert "'model'" in cli("export", local_place, tmp_path / "out", "--at", "modle", code=2).err


def test_damage_leaves_an_earlier_export_as_it_was(place, tmp_path):
    save(Tied(), place)
    flip_a_bit(files_in(place.location, ".safetensors")[0])
    (out := tmp_path / "exports/out").parent.mkdir()
    out.write_text("earlier")
    assert "--replace" in cli("export", place, out, code=2).err
    assert "fails its checksum" in cli("export", place, out, "--replace", code=1).err
    assert [file.read_text() for file in out.parent.iterdir()] == ["earlier"]


def test_no_file_of_a_checkpoint_is_overwritten(tmp_path):
    recordable.save(Tied(), tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    assert "part of a checkpoint" in cli("export", tmp_path, file, "--replace", code=2).err
    cli("verify", tmp_path)


def test_the_state_of_a_subclass_is_not_left_out_in_silence(tmp_path):
    recordable.save({"w": slotted(2.0)}, tmp_path / "exp")
    result = processes.run("-m", "recordable", "export", tmp_path / "exp", tmp_path / "out.safetensors")
    assert "Only the elements of w" in result.stderr
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), {"w": torch.full([2], 2.0)})


def test_the_function_writes_what_the_command_does(place, tmp_path):
    save(experiment(), place)
    result = cli("export", place, tmp_path / "command", "--at", "model", "--dtype", "float16")
    assert "End the name with .safetensors" in result.err
    with pytest.warns(
        UserWarning, match="function is a single safetensors file. Only a model of transformers"
    ):
        export(
            place.url, tmp_path / "function", at=("model",), dtype=torch.half, storage_options=place.options
        )
    assert (tmp_path / "function").read_bytes() == (tmp_path / "command").read_bytes()
    with pytest.raises(recordable.MismatchError, match="replace=True"):
        export(place.url, tmp_path / "function", at="model", storage_options=[place.options, None])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtype_casts_the_floating_weights_alone(exported, dtype):
    floating = {
        "large": torch.randn(1100, 2100)[:, 1:],
        "half": torch.randn(3).half(),
        "none": torch.zeros(0),
    }
    floating["mask"] = torch.tensor([-torch.inf, 6e4, 6e4])
    others = {"odd": torch.ones(3, dtype=torch.int8), "count": torch.tensor(2**40)}
    expected = {name: each.to(getattr(torch, dtype)) for name, each in floating.items()} | others
    assert_same(exported(floating | others, "--dtype", dtype), expected)


def test_an_overflow_is_an_error_that_leaves_the_earlier_export(memory_place, tmp_path):
    recordable.save({"fine": torch.ones(2), "huge": torch.tensor([1.0, -7e4])}, tmp_path / "exp")
    put(memory_place.location, b"earlier")
    result = cli("export", tmp_path / "exp", memory_place, "--dtype", "float16", "--replace", code=2)
    assert "huge holds -70000" in result.err
    assert "--dtype" in result.err
    assert [*contents(memory_place.location.parent).values()] == [b"earlier"]


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "fp17", ""])
def test_a_dtype_that_is_no_ordinary_float_is_refused(tmp_path, dtype):
    recordable.save(Tied(), tmp_path / "exp")
    assert "bfloat16" in cli("export", tmp_path / "exp", tmp_path / "out", "--dtype", dtype, code=2).err


@pytest.mark.parametrize("slab", [4, 24, 100, 10_000])
def test_views_are_gathered_a_slab_at_a_time(exported, monkeypatch, slab):
    monkeypatch.setattr(elements, "_BATCH", slab)
    base = torch.randn(4, 5, 14)
    weights = {
        "base": base,
        "sparse": base[1:, :, ::2],
        "turned": base.permute(2, 0, 1),
        "one": base[:1, 1:, 3:],
    }
    assert_same(exported(weights), weights)


def test_a_folder_takes_no_ordinary_module(tmp_path):
    recordable.save(Tied(), tmp_path / "exp")
    assert "model.safetensors" in cli("export", tmp_path / "exp", f"{tmp_path}/out/", code=2).err
    assert not (tmp_path / "out").exists()


# Folders, from what `convert` makes of one. That takes no transformers.

CONFIG = {"model_type": "any", "torch_dtype": "float32", "text_config": {"dtype": "float32"}}


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LARGEST_SHARD", 100)
    weights = {f"layer.{number}.weight": torch.randn(10) for number in range(5)}
    metadata = {"config.json": CONFIG | {"transformers_weights": "other.safetensors"}}
    recordable.save(weights, tmp_path / "exp", metadata=metadata)
    return weights


def held(location):
    return {path.removeprefix(f"{location.path}/"): bytes(data) for path, data in contents(location).items()}


def test_a_converted_folder_comes_back_in_shards_with_an_index(converted, place, tmp_path):
    report = cli("export", tmp_path / "exp", Place(f"{place.url}/", place.options), "--json").json
    files = held(place.location)
    assert report == {"tensors": 5, "size": sum(map(len, files.values()))}
    assert json.loads(files.pop("config.json")) == CONFIG
    homes = json.loads(files.pop("model.safetensors.index.json"))["weight_map"]
    assert sorted(files) == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert_same({name: safetensors.torch.load(files[file])[name] for name, file in homes.items()}, converted)


def test_a_converted_trainers_folder_gives_its_adapter(tmp_path):
    state = {"model": {"lora_A.weight": torch.ones(2)}, "trainer_state": {"global_step": 3}}
    recordable.save(state, tmp_path / "exp", metadata={"adapter_config.json": {"r": 2}})
    export(tmp_path / "exp", tmp_path / "out")
    assert_same(safetensors.torch.load_file(tmp_path / "out/adapter_model.safetensors"), state["model"])
    assert json.loads((tmp_path / "out/adapter_config.json").read_text()) == {"r": 2}


def test_a_converted_folder_with_a_bin_file_comes_back_as_a_folder(tmp_path):
    put(locate(tmp_path / "hub/config.json"), b"{}")
    torch.save(state := nn.Linear(2, 2).state_dict(), tmp_path / "hub/pytorch_model.bin")
    recordable.convert(tmp_path / "hub", tmp_path / "exp")
    export(tmp_path / "exp", tmp_path / "out")
    assert_same(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), state)


def test_the_command_writes_a_file_under_any_new_name_as_release_1_did(converted, tmp_path):
    assert "end its name with /" in cli("export", tmp_path / "exp", tmp_path / "command").err
    assert_same(safetensors.torch.load_file(tmp_path / "command"), converted)
    assert not cli("export", tmp_path / "exp", tmp_path / "command.safetensors").err
    export(tmp_path / "exp", tmp_path / "function-0.5B")
    assert (tmp_path / "function-0.5B/config.json").exists()


def test_replacing_a_folder_removes_the_earlier_shards_and_keeps_other_files(converted, place, tmp_path):
    put(place.location / "README.md", b"mine")
    put(place.location / "unfinished-export-1234abcd/model.safetensors", b"killed")
    assert "--replace" in cli("export", tmp_path / "exp", place, code=2).err
    cli("export", tmp_path / "exp", place, "--replace")
    cli("export", tmp_path / "exp", place, "--replace", "--dtype", "bfloat16")
    files = held(place.location)
    assert files.keys() == {"README.md", "config.json", "model.safetensors"}
    assert files["config.json"].count(b"bfloat16") == 2


def test_damage_leaves_no_new_folder_and_an_earlier_one_as_it_was(converted, place, tmp_path):
    export(tmp_path / "exp", place.url, storage_options=place.options)
    before = held(place.location)
    flip_a_bit(files_in(locate(tmp_path / "exp"), ".safetensors")[0])
    assert "fails its checksum" in cli("export", tmp_path / "exp", place, "--replace", code=1).err
    assert held(place.location) == before
    with pytest.raises(recordable.CorruptError):
        export(tmp_path / "exp", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_folder_has_no_config_until_all_its_files_are_there(converted, tmp_path, monkeypatch):
    export(tmp_path / "exp", out := tmp_path / "out")
    rename, seen = os.replace, []
    monkeypatch.setattr(
        os, "replace", lambda *paths: (seen.append((out / "config.json").exists()), rename(*paths))
    )
    export(tmp_path / "exp", out, replace=True)
    assert seen == [False] * 5


def test_a_folder_never_replaces_a_checkpoint_a_file_or_another_kind_of_model(converted, tmp_path):
    recordable.Run(tmp_path / "run").save(1, {"weight": torch.ones(2)})
    put(locate(tmp_path / "adapter/adapter_config.json"), b"{}")
    put(locate(tmp_path / "file"), b"mine")
    before = contents(locate(tmp_path))
    for name in "exp", "exp/builtins.dict", "run", "run/step-000001", "adapter", "file":
        with pytest.raises(recordable.MismatchError):
            export(tmp_path / "exp", f"{tmp_path}/{name}/", replace=True)
    assert contents(locate(tmp_path)) == before
