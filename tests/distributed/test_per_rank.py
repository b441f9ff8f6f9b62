"""`PerRank`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import recordable
from recordable import PerRank, RestoreReport
from tests.distributed import stages
from tests.distributed.launch import on_ranks
from tests.distributed.stages import contents, heard, quiet


def build(number):
    torch.manual_seed(number)
    model = nn.Linear(2, 2)
    local = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    return {"tokens": PerRank(number), "buffer": PerRank([torch.ones(1)] * number), "local": PerRank(local)}


def facts(state):
    return state["tokens"].value, len(state["buffer"].value), contents(state["local"].value)


def save(where):
    state = build(1 + dist.get_rank())
    stages.train(state["local"].value)
    with quiet(), recordable.Run(where, distributed=True, background=True) as run:
        run.save(1, state)
    return facts(state)


def resume(where):
    state = build(7)
    held = dict(state)
    with heard() as said, recordable.Run(where, distributed=True) as run:
        run.resume(state)
    assert all(state[name] is each for name, each in held.items())
    return facts(state), run.report, " ".join(said)


def test_each_rank_gets_its_own_value_and_another_world_size_is_warned_of(tmp_path):
    saved = on_ranks(2, save, tmp_path)
    assert on_ranks(2, resume, tmp_path) == [(each, RestoreReport(), "") for each in saved]

    results = on_ranks(3, resume, tmp_path)
    assert [each[0] for each in results] == [*saved, facts(build(7))]
    assert results[2][1].different[:3] == ["tokens", "buffer", "local"]
    ((only, _, said),) = on_ranks(1, resume, tmp_path)
    assert only == saved[0]
    assert all("PerRank" in each for each in (said, results[0][2], results[2][2]))

    step = tmp_path / "step-000001"
    assert facts(recordable.load(step)) == saved[0]
    assert 2 in [each.value for each in recordable.load(step / "ranks/000001") if isinstance(each, PerRank)]


def restore_tokens(where):
    state = {"tokens": PerRank(0)}
    with heard() as said:
        report = recordable.restore(state, where, distributed=True)
    return state["tokens"].value, report.different, "PerRank" in " ".join(said)


def test_a_value_that_one_process_saved_goes_to_rank_0_alone(tmp_path):
    recordable.save({"tokens": PerRank(5)}, tmp_path)
    assert on_ranks(2, restore_tokens, tmp_path) == [(5, [], True), (0, ["tokens"], True)]


def test_an_entry_that_has_been_marked_since_is_refused_with_the_rule_that_restores_it(tmp_path):
    recordable.save({"tokens": 5}, tmp_path)
    with pytest.raises(recordable.MismatchError, match=r"rename=\{'tokens': 'tokens/value'\}"):
        recordable.restore(state := {"tokens": PerRank(0)}, tmp_path)
    recordable.restore(state, tmp_path, rename={"tokens": "tokens/value"})
    assert state["tokens"].value == 5


def on_some_ranks(where):
    rank = dist.get_rank()

    def state(seed):
        return (
            {"last": PerRank(seed + rank), "random": torch.Generator().manual_seed(seed + rank)}
            if rank
            else {}
        )

    with quiet():
        recordable.save(state(10), where, distributed=True)
        live = state(20)
        assert recordable.restore(live, where, distributed=True) == RestoreReport()
    with pytest.raises(recordable.UnsupportedError, match="Keep it out of `PerRank`"):
        recordable.save(PerRank(fully_shard(nn.Linear(3, 3))), where / "sharded", distributed=True)
    return live and (live["last"].value, live["random"].initial_seed())


def test_only_some_ranks_need_have_one_and_it_takes_no_shards(tmp_path):
    assert on_ranks(3, on_some_ranks, tmp_path) == [{}, (11, 11), (12, 12)]
