"""The checkpoint is the union of the ranks' trees by path, and each rank gets its own part of it back."""

import random

import numpy as np
import pyhocon
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import recordable
from recordable import MismatchError, RestoreReport
from tests.distributed import stages
from tests.distributed.launch import on_ranks
from tests.distributed.stages import heard, pooled, quiet, whole


def together(call, *arguments, **keywords):
    return call(*arguments, distributed=True, **keywords)


def flat_state(shift):
    rank = dist.get_rank()
    weights = {f"layers.{number}.weight": torch.full((2,), number + shift) for number in (rank, rank + 2)}
    return {
        f"stage{rank}": torch.full((3,), rank + shift),
        "weights": weights | {"shared": torch.full((2,), 7.0 + shift)},
        "experts": [nn.Linear(1, 1) if number == rank else None for number in range(2)],
        "pair": (torch.full((1,), shift), None if rank else torch.full((1,), shift)),
        "by_number": {(rank, "loss"): rank + shift},
        "step": 5 + rank + shift,
    }


def save_and_restore_flat(where):
    saved, live = flat_state(0.0), flat_state(100.0)
    if dist.get_rank():  # Data that a job makes as it runs.
        saved["weights"]["best"] = torch.ones(1)
    with quiet():
        together(recordable.save, saved, where)
        assert together(recordable.restore, live, where) == RestoreReport()
    for state in (saved, live):
        state["experts"] = [each and each.weight for each in state["experts"]]
    torch.testing.assert_close(live, saved | {"step": 5.0}, rtol=0, atol=0)


def test_dicts_and_lists_are_united_and_no_rank_gets_anothers_entries(tmp_path):
    on_ranks(2, save_and_restore_flat, tmp_path)
    loaded = recordable.load(tmp_path)
    assert list(loaded) == ["stage0", "stage1", "weights", "experts", "pair", "by_number", "step"]
    assert list(loaded["weights"]) == [*(f"layers.{number}.weight" for number in range(4)), "shared", "best"]
    assert [each[0].item() for each in loaded["weights"].values()] == [0, 1, 2, 3, 7, 1]
    assert loaded["by_number"] == {(0, "loss"): 0, (1, "loss"): 1}
    assert list(map(type, loaded["experts"])) == [nn.Linear, nn.Linear]
    assert recordable.load(next((tmp_path / "builtins.dict/experts").glob("1"))).weight.shape == (1, 1)


class Position:
    """Keyed by rank, as loaders are for torch.distributed.checkpoint. Its state is made of its very attributes."""

    def __init__(self, start):
        self.rank, self.count = dist.get_rank(), start
        self.buffer, self.seen = torch.full((start % 7 + 1,), start), {"samples": [start]}

    def state_dict(self):
        own = {"count": self.count, "buffer": self.buffer, "seen": self.seen, "bytes": bytes([self.count])}
        return {f"rank{self.rank}": own, "version": 1}

    def load_state_dict(self, state):
        own = state.pop(f"rank{self.rank}")
        assert state == {"version": 1} and own["bytes"] == bytes([own["count"]])
        self.count, self.buffer, self.seen = own["count"], own["buffer"], own["seen"]


def save_positions(where):
    with quiet(), together(recordable.Run, where) as run:
        run.resume(state := {"loader": Position(0)})
        state["loader"] = Position(100 + dist.get_rank())
        run.save(1, state)
        run.resume({"loader": (live := Position(0))})
    assert run.report == RestoreReport()
    return live.count, live.buffer.tolist(), live.seen


def restore_positions(where):
    state = {"loader": Position(0)}
    with pytest.raises(MismatchError, match="loader/rank2: stored, but not in the target"):
        together(recordable.restore, state, where)
    report = together(recordable.restore, state, where, strict=False)
    return state["loader"].count, report.unexpected


def test_a_stateful_object_that_is_keyed_by_rank_gets_its_own_key_and_a_lost_rank_is_reported(tmp_path):
    expected = [(n, [n] * (n % 7 + 1), {"samples": [n]}) for n in (100, 101, 102)]
    assert on_ranks(3, save_positions, tmp_path) == expected
    step = tmp_path / "step-000001"
    assert on_ranks(2, restore_positions, step) == [(100, ["loader/rank2"]), (101, ["loader/rank2"])]
    assert recordable.load(step, plain=True)["loader"]["rank2"]["seen"] == {"samples": [102]}


class Mixture(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(4, 4)
        self.experts = nn.ModuleDict({str(number): nn.Linear(4, 3) for number in range(4)})
        for number in set(range(4)) - set(experts):
            del self.experts[str(number)]


def experts(groups, seed, where):
    """Each group of ranks shards its own experts, and all of them shard the router."""
    mesh = init_device_mesh("cpu", (groups, dist.get_world_size() // groups), mesh_dim_names=("ep", "dp"))
    torch.manual_seed(seed)
    model = Mixture(range(mesh["ep"].get_local_rank(), 4, groups))
    for expert in model.experts.values():
        fully_shard(expert, mesh=mesh["dp"])
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with quiet():
        together(recordable.restore if seed else recordable.save, model, where)
    return {name: whole(each) for name, each in model.named_parameters()}


def test_experts_on_sub_meshes_restore_onto_others(tmp_path):
    saved = pooled(on_ranks(4, experts, 2, 0, tmp_path))
    assert pooled(on_ranks(3, experts, 3, 1, tmp_path)) == saved
    loaded = recordable.load(tmp_path, trusted=["tests"])
    assert {name: whole(each) for name, each in loaded.named_parameters()} == saved
    assert list(loaded.experts) == list("0123")


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


class SavesItself(recordable.Recordable, nn.Linear):
    def save(self, output_dir):
        recordable.save(dict(self.named_parameters()), output_dir)

    @classmethod
    def load(cls, restore_dir):
        (layer := cls(6, 6)).load_state_dict(recordable.load(restore_dir), assign=True)
        return layer


def one_name_for_two_weights(where):
    rank, grid = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    uneven = [DeviceMesh("cpu", ranks) for ranks in ([0], [1, 2, 3])][rank > 0]
    crossed = [DeviceMesh("cpu", ranks) for ranks in ([0, 3], [1, 2])][rank in (1, 2)]
    layouts = {
        "plain": (rank // 2, None),
        "only the last": (rank == 3, None),
        "stages": (rank // 2, grid["dp"]),
        "columns": (rank % 2, grid["pp"]),
        "replicas": (rank // 2, grid),
        "uneven": (rank > 0, uneven),
        "crossed": (rank in (1, 2), crossed),
    }
    for seed, mesh in layouts.values():
        torch.manual_seed(seed)
        layer = nn.Linear(6, 6) if mesh is None else fully_shard(nn.Linear(6, 6), mesh=mesh)
        others = [] if mesh is not None else [SavesItself(6, 6), nn.Linear(6, 6 + seed)]
        for entry in (
            layer,
            layer.state_dict(),
            Wrapper(layer),
            torch.optim.SGD(layer.parameters()),
            *others,
        ):
            with pytest.raises(MismatchError, match=r"parameter model\S* differs between ranks.*PerRank"):
                together(recordable.save, {"model": entry}, where)

    torch.manual_seed(0)
    together(recordable.save, fully_shard(nn.Linear(6, 6), mesh=grid["dp"]), where / "alike")
    statistic = DTensor.from_local(torch.full((1,), float(rank)), crossed, [Shard(0)])
    with heard() as said:
        together(recordable.save, {"norm": statistic}, where / "other")
    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (4,)), [Shard(0)])
    with pytest.raises(MismatchError, match="shards of weight do not add up"):
        together(recordable.save, {"weight": sharded} if rank else {}, where)
    return said


def test_one_name_for_different_weights_is_an_error_on_any_mesh_and_other_tensors_get_a_warning(tmp_path):
    (warning,), *others = on_ranks(4, one_name_for_two_weights, tmp_path)
    assert "Only rank 0's norm is stored" in warning and "PerRank" in warning and others == [[]] * 3
    assert recordable.load(tmp_path / "other")["norm"].tolist() == [0, 3]
    assert sorted(each.parent.name for each in tmp_path.rglob("manifest-*")) == ["alike", "other"]


def reached_twice(where):
    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 1))  # One shard is empty.
        return fully_shard(layers, mesh=init_device_mesh("cpu", (2,)))

    model, live, other = build(0), build(1), build(2)
    together(recordable.save, {"copy": model.state_dict(), "wrapper": Wrapper(model)}, where)
    with quiet():
        together(recordable.restore, {"copy": other.state_dict(), "wrapper": Wrapper(live)}, where)
    saved, *restored = (list(map(whole, each.parameters())) for each in (model, live, other))
    assert restored == [saved] * 2
    return saved


def test_a_dtensor_that_is_reached_twice_is_stored_once(tmp_path):
    saved, _ = on_ranks(2, reached_twice, tmp_path)
    assert recordable.inspect(tmp_path).size < 1.02 * sum(map(len, saved))
    loaded = recordable.load(tmp_path, trusted=["tests"])
    weight, copy = loaded["wrapper"].model[0].weight, loaded["copy"]["0.weight"]
    assert list(map(whole, loaded["copy"].values())) == saved
    assert (type(weight), type(copy), copy.data_ptr()) == (nn.Parameter, torch.Tensor, weight.data_ptr())
    assert whole(recordable.load(tmp_path, at="copy", mmap=True)["0.bias"]) == saved[1]


def older_kind(where, axis, ranks, saves):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    values = torch.arange(30.0).view(5, 6)
    tensor = sharded_tensor.zeros(ChunkShardingSpec(axis, [f"rank:{rank}/cpu" for rank in ranks]), 5, 6)
    boxes = [(each.metadata.shard_offsets, each.metadata.shard_sizes) for each in tensor.local_shards()]
    own = [values[row : row + rows, column : column + columns] for (row, column), (rows, columns) in boxes]
    for shard, part in zip(tensor.local_shards(), own, strict=True) if saves else ():
        shard.tensor.copy_(part)
    with quiet():
        together(recordable.save if saves else recordable.restore, {"table": tensor}, where)
    assert all(
        torch.equal(shard.tensor, part) for shard, part in zip(tensor.local_shards(), own, strict=True)
    )
    with pytest.raises(recordable.UnsupportedError, match="not one plain box"):
        twice = sharded_tensor.zeros(ChunkShardingSpec(0, ["rank:0/cpu"] * 2), 4)
        together(recordable.save, twice, where / "twice")


def test_the_older_sharded_tensor_is_resharded_too(tmp_path):
    on_ranks(3, older_kind, tmp_path, 0, [1, 2], True)
    on_ranks(2, older_kind, tmp_path, 1, [0, 1], False)
    assert torch.equal(recordable.load(tmp_path)["table"], torch.arange(30.0).view(5, 6))


def with_files(shift):
    torch.manual_seed(shift + (rank := dist.get_rank()))
    model = nn.Module()
    model.add_module(f"stage{rank}", stage := nn.Linear(1, 1))
    stage.config = pyhocon.ConfigFactory.parse_string(f"rank = {rank}")
    base = np.arange(6.0) + shift + rank
    own = {"layer": SavesItself(6, 6), "views": [base, base[::2]], "random": random.Random(shift + rank)}
    return {"model": model, f"own{rank}": own}


def save_and_restore_files(where):
    saved, live = with_files(0), with_files(10)
    with quiet():
        together(recordable.save, saved, where)
        together(recordable.save, saved, where)  # It drops none of the other rank's records.
        together(recordable.restore, live, where)
    saved, live = (state[f"own{dist.get_rank()}"] for state in (saved, live))
    assert torch.equal(saved["layer"].weight, live["layer"].weight)
    assert saved["random"].random() == live["random"].random()
    return whole(saved["layer"].weight)


def test_what_only_a_later_rank_has_brings_its_files_and_its_views(tmp_path):
    weights = on_ranks(2, save_and_restore_files, tmp_path)
    recordable.verify(tmp_path)
    loaded = recordable.load(tmp_path, trusted=["tests"])
    assert [stage.config["rank"] for stage in loaded["model"].children()] == [0, 1]
    assert [whole(loaded[f"own{rank}"]["layer"].weight) for rank in range(2)] == weights
    base, view = loaded["own1"]["views"]
    assert view.tolist() == [1, 3, 5] and np.shares_memory(base, view)


class GivesItsModel(Wrapper):
    def state_dict(self):
        return {"model": self.model}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"].state_dict())


def stage_in_a_state_dict(where):
    def build(seed):
        torch.manual_seed(seed)
        return GivesItsModel(stages.cut(stages.Model(), dist.get_rank(), 2))

    together(recordable.save, saved := build(0), where)
    together(recordable.restore, live := build(1), where, trusted=["tests"])
    torch.testing.assert_close(live.model.state_dict(), saved.model.state_dict(), rtol=0, atol=0)


def test_a_stage_that_is_handed_over_whole_is_this_ranks(tmp_path):
    on_ranks(2, stage_in_a_state_dict, tmp_path)
    assert len(recordable.load(tmp_path, trusted=["tests"]).model.layers) == stages.LAYERS


def start_without_a_network(where, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(recordable.StorageError, match=r"Cannot start the gloo group.*nosuch0") as caught:
        together(recordable.save, {}, where)
    assert "died" not in str(caught.value)
    monkeypatch.undo()
    dist.group.WORLD.bound_device_id = device = torch.device("xpu", 0)
    together(recordable.save, {}, where)
    assert dist.group.WORLD.bound_device_id == device
    dist.group.WORLD.bound_device_id = None


def test_a_gloo_group_that_cannot_start_says_why_and_one_starts_beside_any_accelerators(tmp_path):
    on_ranks(1, start_without_a_network, tmp_path, pytest.MonkeyPatch())
    assert recordable.load(tmp_path) == {}
