import io
import json
import os
import tempfile
import zipfile
from functools import partial

import pytest
import safetensors.torch
import torch

import recordable
from recordable import convert
from recordable.api.save import save_content
from recordable.tools.convert import file_tensor
from stores import locate
from tests.cli.commands import Tied, cli, contents, put
from tests.servers import Place


def pickled(obj, **keywords):
    torch.save(obj, file := io.BytesIO(), **keywords)
    return file.getvalue()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_file_becomes_a_checkpoint_with_its_ties(place, tmp_path, is_zip):
    weights = Tied().state_dict()
    put(
        place.location, data := pickled({"model": weights, "epoch": 3}, _use_new_zipfile_serialization=is_zip)
    )
    assert cli("convert", place, tmp_path / "new", "--json").json["source"] == "torch.save"
    loaded = recordable.load(tmp_path / "new")
    torch.testing.assert_close(loaded, {"model": weights, "epoch": 3}, rtol=0, atol=0)
    assert loaded["model"]["head.weight"].data_ptr() == loaded["model"]["embedding.weight"].data_ptr()
    assert place.location.read_bytes(len(data)) == data


def test_a_safetensors_file_keeps_its_dtypes_and_metadata(place, tmp_path):
    tensors = {
        "a": torch.randn(3, 2).bfloat16(),
        "b": torch.tensor(7),
        "c": torch.zeros(0, 2),
        "d": torch.ones(3) > 0,
    }
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors", {"origin": "hub"})
    cli("convert", tmp_path / "in.safetensors", place)
    with recordable.options(storage_options=place.options):
        torch.testing.assert_close(recordable.load(place.url), tensors, rtol=0, atol=0)
        assert recordable.inspect(place.url).metadata == {"origin": "hub"}


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_module_needs_permission(tmp_path, is_zip):
    (tmp_path / "model.pt").write_bytes(pickled(model := Tied(), _use_new_zipfile_serialization=is_zip))
    refusal = cli("convert", tmp_path / "model.pt", tmp_path / "new", code=2).err
    assert "--allow-pickle" in refusal
    assert "Tied" in refusal
    assert not (tmp_path / "new").exists()
    cli("convert", tmp_path / "model.pt", tmp_path / "new", "--allow-pickle")
    assert torch.equal(recordable.load(tmp_path / "new").head.weight, model.head.weight)


@pytest.mark.parametrize("is_bare", [False, True])
def test_an_older_folder_gains_checksums_and_is_left_as_it_was(place, tmp_path, is_bare):
    folder = place.location / ("" if is_bare else "codenets.recordable.RecordableMapping")
    put(
        folder / "progress/codenets.recordable.DictRecordable/state_dict.json",
        json.dumps({"epoch": 3}).encode(),
    )
    before = contents(place.location)
    assert "unverified" in cli("convert", place, tmp_path / "new").err
    load = recordable.runtime_load_recordable_mapping if is_bare else recordable.runtime_load_recordable
    assert load(tmp_path / "new") == {"progress": {"epoch": 3}}
    cli("verify", tmp_path / "new")
    assert contents(place.location) == before


def flipped(data, marker):
    at = data.index(marker)
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


WEIGHTS = {"w": torch.full([100], 65, dtype=torch.uint8)}


@pytest.mark.parametrize(
    "data",
    [
        flipped(pickled(WEIGHTS), b"A" * 100),
        pickled(WEIGHTS)[:-200],
        pickled(WEIGHTS, _use_new_zipfile_serialization=False)[:-20],
        safetensors.torch.save(WEIGHTS)[:-1],
        safetensors.torch.save(WEIGHTS).replace(b"[100]", b"[999]"),
    ],
    ids=["flipped bit", "short archive", "short pickle", "short safetensors", "wrong shape"],
)
def test_a_damaged_file_is_not_converted(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    assert str(tmp_path / "in") in cli("convert", tmp_path / "in", tmp_path / "new", code=1).err
    assert not (tmp_path / "new").exists()


def test_an_archive_written_without_checksums_converts(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(WEIGHTS, tmp_path / "in")
    finally:
        torch.serialization.set_crc32_options(True)
    cli("convert", tmp_path / "in", tmp_path / "new")
    assert torch.equal(recordable.load(tmp_path / "new")["w"], WEIGHTS["w"])


def test_convert_refuses_what_would_change_or_lose_something(tmp_path):
    torch.save(WEIGHTS, tmp_path / "in")
    (tmp_path / "text").write_text("not weights")
    recordable.save(WEIGHTS, tmp_path / "exp")
    (inside,) = (tmp_path / "exp").rglob("*.safetensors")
    before = contents(locate(tmp_path))
    assert "neither" in cli("convert", tmp_path / "text", tmp_path / "new", code=2).err
    assert "recordable copy" in cli("convert", tmp_path / "exp", tmp_path / "new", code=2).err
    assert "--replace" in cli("convert", tmp_path / "in", tmp_path / "exp", code=2).err
    for source, target in [(tmp_path / "in",) * 2, (tmp_path, tmp_path / "new"), (inside, tmp_path / "exp")]:
        assert "could change" in cli("convert", source, target, "--replace", code=2).err
    assert contents(locate(tmp_path)) == before
    cli("convert", tmp_path / "in", Place(str(tmp_path / "exp")), "--replace")


def varied():
    """Views, layouts and dtypes. Two tensors are longer than the pieces in which they are copied."""
    base, long = torch.randn(6, 8), torch.randn(3, 5, 101, 1001)
    kernel = torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last)
    return {
        "module": Tied().state_dict(),
        "parameters": Tied().state_dict(keep_vars=True),
        "views": [base, base[2:4], base.T, base[:, 3]],
        "overlapping": tuple(torch.arange(9.0).unfold(0, 5, 4)),
        "layouts": [torch.randn(4, 3).T, torch.randn(3).expand(2, 3), torch.randn(3).expand(1, 3), kernel],
        "long": [long, long.clone().permute(3, 1, 0, 2)],
        "dtypes": [torch.ones(3).to(each) for each in (torch.bfloat16, torch.bool, torch.complex128)],
        "small": {0: torch.tensor(1.5), 1: torch.zeros(0, 3), "dtype": torch.float16, "betas": (0.9, None)},
    }


def stored(folder):
    files = [each for each in folder.rglob("*") if each.is_file() and not each.name.startswith("manifest")]
    return {each.relative_to(folder): each.read_bytes() for each in files}


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_streamed_file_gives_the_very_bytes_that_saving_its_loaded_value_does(
    tmp_path, monkeypatch, is_zip
):
    value = varied() | ({"float8": torch.ones(3).to(torch.float8_e5m2)} if is_zip else {})
    torch.save(value, tmp_path / "in", _use_new_zipfile_serialization=is_zip)
    recordable.save(torch.load(tmp_path / "in"), tmp_path / "saved")
    monkeypatch.delattr(torch, "load")  # Guards the private names and the layout that torch writes.
    monkeypatch.setattr(file_tensor, "_LARGEST_MAPPED", 1 << 20)
    convert(tmp_path / "in", tmp_path / "new")
    assert stored(tmp_path / "new") == stored(tmp_path / "saved")


def test_a_transposed_tensor_is_not_mapped_again_for_each_piece_that_is_written(tmp_path, monkeypatch):
    torch.save(tensor := torch.rand(5000, 1024).T, tmp_path / "in")
    copy, extents = file_tensor.copy_in_tiles, []

    def counted(source, target):
        extents.append(len(source.base))
        copy(source, target)

    monkeypatch.setattr(file_tensor, "copy_in_tiles", counted)
    monkeypatch.setattr(file_tensor, "_BAND_BYTES", 12 << 20)
    convert(tmp_path / "in", tmp_path / "new")
    assert torch.equal(recordable.load(tmp_path / "new"), tensor)
    assert sum(extents) < 4 * tensor.nbytes  # Two bands, and the row that they share.


def test_tensors_that_cannot_be_streamed_are_left_to_torch(tmp_path):
    value = {"sparse": torch.eye(2).to_sparse(), "conjugate": torch.tensor([1j]).conj()}
    for name, tensor in value.items():
        torch.save(tensor, tmp_path / name)
        convert(tmp_path / name, tmp_path / "new", replace=True)
        torch.testing.assert_close(recordable.load(tmp_path / "new"), tensor)


def test_an_archive_that_was_compressed_afterwards_keeps_its_values(tmp_path):
    weights = {"w": torch.zeros(50), "after": torch.randn(500)}
    with (
        zipfile.ZipFile(io.BytesIO(pickled(weights))) as plain,
        zipfile.ZipFile(tmp_path / "in", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    convert(tmp_path / "in", tmp_path / "new")
    torch.testing.assert_close(recordable.load(tmp_path / "new"), weights, rtol=0, atol=0)


def test_a_file_that_is_rewritten_meanwhile_is_not_converted(tmp_path, monkeypatch):
    def rewrite_first(*arguments, **keywords):
        torch.save({"other": torch.zeros(1000)}, tmp_path / "in")
        save_content(*arguments, **keywords)

    torch.save(WEIGHTS, tmp_path / "in")
    monkeypatch.setattr("recordable.tools.convert.save_content", rewrite_first)
    with pytest.raises(recordable.StorageError, match="changed while"):
        convert(tmp_path / "in", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_the_function_takes_urls_and_the_flags_and_leaves_no_download(place, tmp_path, monkeypatch):
    put(place.location / "model.pt", pickled(model := Tied()))
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    run = partial(convert, f"{place.url}/model.pt", tmp_path / "new", storage_options=place.options)
    with pytest.raises(recordable.UntrustedError, match="allow_pickle=True"):
        run()
    run(allow_pickle=True)
    with pytest.raises(recordable.MismatchError, match="already holds"):
        run(allow_pickle=True)
    run(allow_pickle=True, replace=True)
    assert torch.equal(recordable.load(tmp_path / "new").head.weight, model.head.weight)
    assert not os.listdir(tempfile.tempdir)
