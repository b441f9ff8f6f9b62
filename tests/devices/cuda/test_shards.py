"""`DTensor`s whose shards are on a device."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import recordable
from recordable.codecs.torch import uploads
from tests.devices.gpu import allocating_only_on, noise, same, two_devices


@pytest.fixture(scope="module", autouse=True)
def world(tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("world") / "rendezvous"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def model(*, is_tied, is_sharded, dtype=torch.float32):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def weight():
        local = noise(512, 64, dtype=dtype)
        return nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]) if is_sharded else local)

    embed = weight()
    return nn.ParameterDict({"embed": embed, "head": embed if is_tied else weight()})


def local(weight):
    return weight.detach().to_local() if isinstance(weight, DTensor) else weight


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_shards_restore_into_untied_weights(is_sharded, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "BATCH_BYTES", 50_000)
    recordable.save(saved := model(is_tied=True, is_sharded=True), tmp_path, distributed=True)
    live = model(is_tied=False, is_sharded=is_sharded, dtype=dtype)
    with pytest.warns(UserWarning, match="head"):
        recordable.restore(live, tmp_path, distributed=True)
    assert all(same(local(each), local(saved["embed"]).to(dtype)) for each in live.values())


@two_devices
def test_new_tensors_follow_the_shards_to_another_device(tmp_path):
    saved = {"model": model(is_tied=False, is_sharded=True), "means": [noise(2)]}
    recordable.save(saved, tmp_path, distributed=True)
    torch.cuda.set_device(1)
    live = {"model": model(is_tied=False, is_sharded=True), "means": []}
    with allocating_only_on("cuda:1"):
        recordable.restore(live, tmp_path, distributed=True)
    assert live["means"][0].device == torch.device("cuda:1")
    assert same(local(live["model"]["head"]), local(saved["model"]["head"]))
