"""Folders that torch.distributed.checkpoint wrote."""

import pickle
import shutil
import sys
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR
from torch.utils._pytree import tree_map_only

import recordable
import tests.distributed.old_torch  # noqa: F401
from recordable import convert
from tests.cli.commands import cli, contents, put
from tests.distributed.launch import on_ranks
from tests.processes import run_code

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

same = partial(torch.testing.assert_close, rtol=0, atol=0)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))


def train(model, optimizer, scheduler=None, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(10.0).reshape(2, 5)).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def grid():
    return torch.arange(3 * 301 * 1501.0).reshape(3, 301, 1501)


def by_name(model, optimizer):
    return {name: [weight, optimizer.state[weight]] for name, weight in model.named_parameters()}


def save_sharded(folder):
    """Return what was saved, with each tensor whole."""
    model = fully_shard(network(0), mesh=init_device_mesh("cpu", (4,)), reshard_after_forward=False)
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.1))
    weights, state = get_state_dict(model, optimizer)
    boxes = distribute_tensor(grid(), init_device_mesh("cpu", (2, 2)), [Shard(2), Shard(1)])
    extra = {"grid": boxes, "transposed": torch.arange(6).reshape(2, 3).T, "step": 2}
    dcp.save({"model": weights, "optimizer": state, "extra": extra}, checkpoint_id=folder)
    return tree_map_only(DTensor, lambda each: each.detach().full_tensor(), by_name(model, optimizer))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    return folder, on_ranks(4, save_sharded, folder)[0]


@pytest.mark.parametrize("place", ["local", "s3"], indirect=True)
def test_the_shards_of_four_ranks_restore_in_one_process(sharded, place, tmp_path):
    for file in sharded[0].iterdir():
        put(place.location / file.name, file.read_bytes())
    before = contents(place.location)
    result = cli("convert", place, tmp_path / "new", "--allow-pickle", "--json")
    assert (result.json["source"], result.err) == ("dcp", "")
    state = {"model": (model := network(1)), "optimizer": torch.optim.AdamW(model.parameters()), "extra": {}}
    recordable.restore(state, tmp_path / "new")
    same(by_name(model, state["optimizer"]), sharded[1])
    assert state["optimizer"].param_groups[0]["lr"] == 0.1
    same(state["extra"], {"grid": grid(), "transposed": torch.arange(6).reshape(2, 3).T, "step": 2})
    assert contents(place.location) == before


@pytest.mark.parametrize("are_named", [True, False])
def test_optimizer_state_that_has_names_follows_them_into_another_order(sharded, tmp_path, are_named):
    convert(sharded[0], tmp_path / "new", allow_pickle=True)
    model = network(1)
    optimizer = torch.optim.AdamW([*(model.named_parameters() if are_named else model.parameters())][::-1])
    recordable.restore({"model": model, "optimizer": optimizer}, tmp_path / "new", exclude="extra")
    same(by_name(model, optimizer), sharded[1])


def decay(step, rate):
    return rate**step


@pytest.mark.parametrize(
    ("optimize", "schedule"),
    [
        (torch.optim.Adam, partial(MultiStepLR, milestones=[3])),
        (torch.optim.SGD, partial(LambdaLR, lr_lambda=partial(decay, rate=0.5))),
    ],
    ids=["numbers as keys", "empty dicts"],
)
def test_what_flattening_did_to_state_dicts_is_undone(tmp_path, optimize, schedule):
    def job(seed):
        optimizer = optimize((model := network(seed)).parameters(), 0.001)
        return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}

    train(**(first := job(0)))
    dcp.save(first, checkpoint_id=tmp_path / "dcp")
    convert(tmp_path / "dcp", tmp_path / "new", allow_pickle=True)
    recordable.restore(second := job(1), tmp_path / "new")
    train(**first, steps=3)
    train(**second, steps=3)
    same(second["model"].state_dict(), first["model"].state_dict())


def test_other_keys_that_may_have_been_numbers_are_named(tmp_path):
    dcp.save({"counts": {7: 1}, "lists": [{}, {"a": [torch.ones(1)]}]}, checkpoint_id=tmp_path / "dcp")
    with pytest.warns(UserWarning, match="The keys of counts are stored as text"):
        convert(tmp_path / "dcp", tmp_path / "new", allow_pickle=True)
    same(recordable.load(tmp_path / "new"), {"counts": {"7": 1}, "lists": [{}, {"a": [torch.ones(1)]}]})


def test_its_metadata_is_not_unpickled_without_permission(sharded, tmp_path):
    refusal = cli("convert", sharded[0], tmp_path / "new", code=2).err
    assert ".metadata is a pickle" in refusal
    assert "--allow-pickle" in refusal
    assert not (tmp_path / "new").exists()


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (".metadata", None),
        (".metadata", lambda data: data[:-9]),
        ("__2_0.distcp", None),
        ("__2_0.distcp", lambda data: data[:-9]),
        ("__2_0.distcp", flip),
    ],
    ids=["no metadata", "short metadata", "no rank", "short rank", "flipped bit"],
)
def test_a_missing_or_damaged_file_is_named_and_nothing_is_written(sharded, tmp_path, name, change):
    file = shutil.copytree(sharded[0], tmp_path / "dcp") / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(recordable.CorruptError if change else recordable.NotFoundError, match=name) as caught:
        convert(tmp_path / "dcp", tmp_path / "new", allow_pickle=True)
    assert caught.value.file == str(file)
    assert not (tmp_path / "new").exists()


def test_shards_that_overlap_and_leave_a_hole_are_refused(sharded, tmp_path):
    folder = shutil.copytree(sharded[0], tmp_path / "dcp")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    chunks = metadata.state_dict_metadata["model.0.bias"].chunks
    chunks[1] = chunks[0]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(recordable.CorruptError, match=r"model\.0\.bias that do not add up"):
        convert(folder, tmp_path / "new", allow_pickle=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_kind_of_source_is_held_in_memory(tmp_path):
    weights = {"weight": torch.ones(200 << 20, dtype=torch.uint8)}
    dcp.save(weights, checkpoint_id=tmp_path / "dcp")
    torch.save(weights, tmp_path / "bin")
    safetensors.torch.save_file(weights, tmp_path / "safetensors")
    code = """
        import re, sys, pathlib, torch.distributed.checkpoint
        from recordable import convert

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10

        before = peak()
        for name in ("dcp", "bin", "safetensors"):
            convert(name, "new", allow_pickle=True, replace=True)
        print(peak() - before)
    """
    assert int(run_code(code, cwd=tmp_path)) < 100
    shutil.rmtree(tmp_path)
