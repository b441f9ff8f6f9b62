import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import recordable
from stores.local import LocalStore
from tests.distributed import job
from tests.distributed.launch import on, on_ranks
from tests.distributed.old_torch import HAS_FSDP_ON_CPU


def train_and_save(layout, where, options=None):
    state = job.build(layout, seed=0)
    job.train(state)
    state["model"](torch.arange(7))  # Saved between two passes, FSDP holds gathered parameters.
    recordable.save(state, where, distributed=dist.is_initialized(), storage_options=options)
    return job.contents(state)


def restore_and_train(layout, where, options=None):
    state = job.build(layout, seed=1)
    report = recordable.restore(state, where, distributed=dist.is_initialized(), storage_options=options)
    assert (report.missing, report.unexpected, report.different) == ([], [], [])
    restored = job.contents(state)
    job.train(state)
    return restored


@pytest.mark.parametrize(
    ("saved_on", "saved_as", "restored_on", "restored_as"),
    [
        (2, "fsdp", 3, "fsdp"),
        (3, "fsdp", 2, "recomputing"),
        (2, "recomputing", 1, "fsdp"),
        (1, "fsdp", 2, "ddp"),
        (0, "plain", 2, "fsdp"),
        (2, "ddp", 3, "fsdp"),
        pytest.param(
            4,
            "hybrid",
            4,
            "fsdp+tp",
            marks=pytest.mark.skipif(not HAS_FSDP_ON_CPU, reason="gloo cannot average"),
        ),
        (4, "fsdp+tp", 3, "fsdp"),
    ],
)
def test_any_layout_restores_into_any_other_and_loads_in_one_process(
    tmp_path, saved_on, saved_as, restored_on, restored_as
):
    saved, *_ = on(saved_on, train_and_save, saved_as, tmp_path)
    assert on(restored_on, restore_and_train, restored_as, tmp_path) == [saved] * restored_on
    assert restore_and_train("plain", tmp_path) == saved

    recordable.verify(tmp_path)
    loaded = recordable.load(tmp_path)
    model = loaded["model"]
    assert job.contents(loaded) == saved
    assert (type(model), type(model.block), type(model.gate.weight)) == (job.Net, nn.Sequential, nn.Parameter)
    assert model.head.weight is model.embed.weight
    assert list(map(id, loaded["optimizer"].param_groups[0]["params"])) == list(map(id, model.parameters()))
    job.train(loaded)
    assert job.contents(loaded)["weights"] != saved["weights"]


@pytest.mark.parametrize("store", ["gcs", "s3"])
def test_two_ranks_save_to_a_bucket_and_three_restore(request, store):
    place = request.getfixturevalue(f"{store}_place")
    saved, _ = on_ranks(2, train_and_save, "fsdp", place.url, place.options)
    assert on_ranks(3, restore_and_train, "fsdp", place.url, place.options) == [saved] * 3


def placed(whole, mesh, placements):
    """Each rank cuts its own part out, since not every gloo can scatter these."""
    return DTensor.from_local(whole.clone(), mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def every_placement(where):
    mesh = init_device_mesh("cpu", (2, 2))
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    placements = [(first, second) for first in choices for second in choices]
    whole = torch.arange(15.0).view(5, 1, 3).bfloat16()
    saved = [placed(whole, mesh, each) for each in placements]
    recordable.save(saved, where, distributed=True)
    for shift in (1, 6):
        moved = placements[shift:] + placements[:shift]
        live = [placed(whole * 0, mesh, each) for each in moved]
        recordable.restore(live, where, distributed=True)
        for tensor, placement in zip(live, moved, strict=True):
            expected = placed(whole, mesh, placement)
            assert torch.equal(tensor.to_local(), expected.to_local()), placement
    return whole


def test_every_placement_on_a_two_dimensional_mesh_restores_into_others(tmp_path):
    whole, *_ = on_ranks(4, every_placement, tmp_path)
    loaded = recordable.load(tmp_path)
    assert [torch.equal(each, whole) for each in loaded] == [True] * 16


def traffic(where, saves):
    """How many bytes this rank writes or reads of a state with 24 MiB sharded and 12 MiB replicated."""
    mesh, sizes = init_device_mesh("cpu", (dist.get_world_size(),)), []
    torch.manual_seed(0)
    sharded = {"sharded": distribute_tensor(torch.rand(6144, 1024), mesh, [Shard(0)])}
    write, read = LocalStore.write, LocalStore.read
    LocalStore.write = lambda *arguments: sizes.append(arguments[2]) or write(*arguments)
    LocalStore.read = lambda *arguments: sizes.extend(map(len, arguments[3])) or read(*arguments)
    if saves:
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))
        recordable.save(sharded | {"model": model}, where, distributed=True)
    else:
        recordable.restore(sharded, where, only=["sharded"], distributed=True)
    return sum(sizes) / 2**20


def test_each_rank_writes_an_even_share_once_and_reads_little_more_than_its_own(tmp_path):
    assert on_ranks(2, traffic, tmp_path, True) == pytest.approx([18, 18], abs=0.6)
    assert all(8 < read < 11 for read in on_ranks(3, traffic, tmp_path, False))


def refusals(where):
    def refused(error, match, call, *arguments, **keywords):
        with pytest.raises(error, match=match):
            call(*arguments, **keywords)

    rank, state = dist.get_rank(), job.build("fsdp", seed=0)
    recordable.save(state, where / "good", distributed=True)
    unsupported, mismatch = recordable.UnsupportedError, recordable.MismatchError
    refused(unsupported, "distributed=True", recordable.save, state, where / "bad")
    refused(unsupported, "distributed=True", recordable.restore, state, where / "good")
    refused(ValueError, "2 ranks", recordable.Run, where / "bad")

    partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
    for error, match, value in [
        (unsupported, "partial sums", partial),
        (mismatch, "differs between ranks", nn.Parameter(torch.full((3,), float(rank)))),
        (mismatch, "value/weight differs between ranks", nn.Linear(1, 1) if rank else 1),
    ]:
        refused(error, match, recordable.save, {"value": value}, where / "bad", distributed=True)
    refused(mismatch, "different steps", recordable.Run(where / "bad", distributed=True).save, rank, state)
    refused(recordable.StorageError, "all share", recordable.save, {}, where / f"bad{rank}", distributed=True)

    with pytest.warns(UserWarning, match="rank 0's") if rank == 0 else contextlib.nullcontext():
        recordable.save({"loss": torch.tensor(rank)}, where / "good", distributed=True)


def test_what_would_be_stored_wrongly_is_refused_on_every_rank(tmp_path):
    on_ranks(2, refusals, tmp_path)
    assert [each.parent.name for each in tmp_path.rglob("manifest-*")] == ["good"]


def test_a_collective_call_without_a_process_group_says_so(tmp_path):
    with pytest.raises(ValueError, match="init_process_group"):
        recordable.save({}, tmp_path, distributed=True)


class Interrupted(recordable.Recordable):
    """Its `load` meets a save that replaces the checkpoint."""

    def __init__(self, where):
        self.where = where

    def save(self, output_dir):
        (output_dir / "where").write_text(str(self.where))

    @classmethod
    def load(cls, restore_dir):
        where = (restore_dir / "where").read_text()
        saving = threading.Thread(target=recordable.save, args=({"entry": cls(where)}, where))
        saving.start()
        saving.join()
        return cls(where)


def restore_while_replaced(where):
    recordable.save(state := {"entry": Interrupted(where)}, where, distributed=True)
    with pytest.raises(recordable.StorageError, match="no job is saving"):
        recordable.restore(state, where, distributed=True)
    return True


def test_a_checkpoint_replaced_under_a_users_load_is_never_mixed_with_the_old_one(tmp_path):
    assert on_ranks(1, restore_while_replaced, tmp_path) == [True]
