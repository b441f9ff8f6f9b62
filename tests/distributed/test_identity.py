"""A rank stays itself, whatever is in the state."""

import argparse
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import recordable
from tests.distributed.launch import on_ranks
from tests.distributed.stages import heard, quiet


def after_a_resume(where, build, change=lambda state: None):
    with quiet(), recordable.Run(where, distributed=True) as run:
        run.resume(saved := build())
        change(saved)
        run.save(1, saved)
        live = build()
        held = dict(live)
        run.resume(live)
    assert run.report == recordable.RestoreReport()
    assert all(live[name] is each for name, each in held.items())
    return live


def with_torchs_types(where):
    from torch.distributed.pipelining import PipelineStage

    rank = dist.get_rank()

    def build():
        return {
            "sampler": DistributedSampler(range(4), shuffle=False),
            "loader": DataLoader(range(4), sampler=DistributedSampler(range(4), shuffle=False)),
            "mesh": init_device_mesh("cpu", (2,)),
            "stage": PipelineStage(nn.ModuleDict({str(rank): nn.Linear(1, 1)}), rank, 2, torch.device("cpu")),
            "args": argparse.Namespace(rank=4),
            "trainer": GivesItsAttributes(sampler=DistributedSampler(range(4))),
        }

    def change(state):
        state["sampler"].set_epoch(3)
        state["args"].rank = 8
        nn.init.constant_(state["stage"].submod[str(rank)].weight, rank + 5)

    live = after_a_resume(where, build, change)
    assert (live["sampler"].epoch, live["args"].rank) == (3, 8)
    assert (live["stage"].stage_index, live["stage"].submod[str(rank)].weight.item()) == (rank, rank + 5)
    return list(live["sampler"]), torch.cat(list(live["loader"])).tolist(), live["mesh"].get_local_rank()


def test_a_sampler_a_mesh_and_a_stage_keep_their_rank_but_a_key_called_rank_is_restored(tmp_path):
    assert on_ranks(2, with_torchs_types, tmp_path) == [([0, 2], [0, 2], 0), ([1, 3], [1, 3], 1)]
    assert list(recordable.load(tmp_path, at="stage")) == ["0", "1"]


class GivesItsAttributes:
    def __init__(self, **parts):
        vars(self).update(parts)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class SavesItself(recordable.Recordable):
    def __init__(self, **parts):
        vars(self).update(parts)

    def save(self, output_dir):
        recordable.save(vars(self), output_dir)

    @classmethod
    def load(cls, restore_dir):
        return cls(**recordable.load(restore_dir, trusted=["torch", "accelerate"]))


class Holds(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        vars(self).update(parts)


class Shuffler(DistributedSampler):
    pass


def inside_other_objects(where):
    mesh, found = init_device_mesh("cpu", (2,)), []
    for holder in (GivesItsAttributes, SavesItself, Holds):

        def build(holder=holder):
            return {"holder": holder(sampler=DistributedSampler(range(4), shuffle=False), mesh=mesh)}

        with heard():
            if dist.get_rank() == 0:
                recordable.save(build(), where / holder.__name__)
        dist.barrier()
        for attributes in (False, True):
            with quiet():
                recordable.restore(live := build(), where / holder.__name__, attributes=attributes)
            found.append((list(live["holder"].sampler), live["holder"].mesh.get_local_rank()))

    recordable.save(
        {"sampler": DistributedSampler(range(4), shuffle=False)}, where / "alone", distributed=True
    )
    with heard():
        recordable.restore(live := {"sampler": Shuffler(range(4))}, where / "alone", distributed=True)
    with pytest.warns(UserWarning, match="DistributedSampler has been made as the first rank saved it"):
        recordable.restore({"sampler": None}, where / "alone", distributed=True)
    return [*found, (list(live["sampler"]), dist.get_rank())]


def test_they_keep_it_inside_other_objects_and_one_that_is_made_anew_is_warned_of(tmp_path):
    assert on_ranks(2, inside_other_objects, tmp_path) == [[([0, 2], 0)] * 7, [([1, 3], 1)] * 7]


def with_hugging_faces_types(where):
    rank = dist.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    import accelerate
    import transformers
    from accelerate.data_loader import BatchSamplerShard

    dated = {} if transformers.__version__ >= "5" else {"logging_dir": "logs"}  # Its default has the time.

    def build():
        return {
            "args": transformers.TrainingArguments(
                str(where), use_cpu=True, ddp_backend="gloo", report_to=[], **dated
            ),
            "accelerator": accelerate.Accelerator(cpu=True),
            "state": accelerate.PartialState(),
            "agent": SavesItself(state=accelerate.PartialState()),
            "batches": BatchSamplerShard(BatchSampler(range(4), 2, False), 2, rank),
        }

    live = after_a_resume(where, build)
    if transformers.__version__ >= "5":
        with heard():  # Release 1.0 stored the process's fields too.
            recordable.restore(
                live["args"], Path(__file__).parents[1] / "integrations/released/arguments", at="args"
            )
    prepared = live["accelerator"].prepare(DataLoader(range(4), 2))
    ranks = [live[name].process_index for name in ("args", "accelerator", "state")]
    return ranks, list(live["batches"]), [batch.tolist() for batch in prepared]


def test_training_arguments_and_accelerates_state_keep_their_rank_so_each_reads_its_own_batches(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    expected = [([0] * 3, [[0, 1]], [[0, 1]]), ([1] * 3, [[2, 3]], [[2, 3]])]
    assert on_ranks(2, with_hugging_faces_types, tmp_path) == expected


def test_lightnings_cluster_environment_keeps_its_rank(tmp_path):
    environments = pytest.importorskip("lightning.fabric.plugins.environments")
    saved, live = environments.LightningEnvironment(), environments.LightningEnvironment()
    recordable.save({"cluster": saved}, tmp_path)
    live.set_world_size(2)
    recordable.restore({"cluster": live}, tmp_path)
    assert live.world_size() == 2
