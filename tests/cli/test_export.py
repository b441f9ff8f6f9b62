import pytest
import safetensors.torch
import torch
from torch import nn

import recordable
from tests import processes
from tests.cli.commands import SavesItself, Tied, cli, experiment, files_in, flip_a_bit, save
from tests.codecs.subclasses import slotted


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
