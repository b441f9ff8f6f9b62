"""Optimizer state that is divided among the ranks, by `ZeroRedundancyOptimizer` or by hand."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import recordable
from recordable import RestoreReport
from recordable.codecs.torch import private
from tests.distributed import stages
from tests.distributed.launch import on, on_ranks
from tests.distributed.stages import contents, heard, pooled, quiet


def build(seed, is_zero=True, **keywords):
    torch.manual_seed(seed)
    model = stages.Model()
    groups, settings = stages.groups_of(model), {"lr": 0.01, "foreach": False}
    if is_zero:
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **settings, **keywords)
    else:
        optimizer = torch.optim.AdamW(groups, **settings)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, stages.decay)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def own_contents(state):
    """Of the parameters that this rank updates. The settings are those of the groups that a scheduler sets."""
    outer = state["optimizer"]
    inner = getattr(outer, "optim", outer)
    assert len(inner.state) == sum(len(group["params"]) for group in inner.param_groups)
    return {name: (*each[:2], contents(state)[name][2]) for name, each in contents(state, inner).items()}


def save(where, is_zero, keywords):
    state = stages.train(build(0, is_zero, **keywords))
    with quiet():
        recordable.save(state, where, distributed=dist.is_initialized())
    return own_contents(state)


def restore(where, is_zero):
    state = build(1, is_zero)
    with quiet():
        assert recordable.restore(state, where, distributed=dist.is_initialized()) == RestoreReport()
    return own_contents(state), own_contents(stages.train(state))


@pytest.mark.parametrize(
    ("saved_on", "keywords", "restored_on", "as_zero"),
    [(2, {}, 3, True), (2, {"parameters_as_bucket_view": True}, 2, False), (0, {}, 2, True)],
)
def test_zero_restores_onto_other_ranks_and_is_a_plain_optimizer_in_one_process(
    tmp_path, saved_on, keywords, restored_on, as_zero
):
    saved = pooled(on(saved_on, save, tmp_path, saved_on > 0, keywords))
    unbroken = stages.train(build(0, is_zero=False))
    expected = contents(unbroken), contents(stages.train(unbroken))
    assert saved == expected[0]
    results = on_ranks(restored_on, restore, tmp_path, as_zero)
    assert tuple(map(pooled, zip(*results, strict=True))) == expected
    loaded = recordable.load(tmp_path, trusted=["tests"])
    assert type(loaded["optimizer"]) is torch.optim.AdamW
    assert (contents(loaded), contents(stages.train(loaded))) == expected


def without_the_model(where, saves):
    state = build(0)
    if saves:
        recordable.save(stages.train(state)["optimizer"], where, distributed=True)
    else:
        with heard():  # It leaves the weights to their model, and says so.
            recordable.restore(state["optimizer"], where, distributed=True)
    return {name: each[1:] for name, each in own_contents(state).items()}


def test_zero_by_itself_is_resharded_by_position(tmp_path):
    assert pooled(on_ranks(2, without_the_model, tmp_path, True)) == pooled(
        on_ranks(3, without_the_model, tmp_path, False)
    )


def each_rank_alone(where):
    rank, saved, live = dist.get_rank(), stages.train(build(0)), build(1)
    with pytest.warns(UserWarning, match=f"optimizer has only the state of rank {rank}'s parameters"):
        recordable.save(saved, where / str(rank))
    dist.barrier()
    with pytest.raises(recordable.MismatchError):
        recordable.restore(live, where / str(1 - rank))
    with quiet():
        assert recordable.restore(live, where / str(rank)) == RestoreReport()
    assert own_contents(stages.train(live)) == own_contents(stages.train(saved))

    saved["optimizer"].consolidate_state_dict(to=0)
    assert private.is_consolidated(saved["optimizer"]) == (rank == 0)
    if rank == 0:
        with heard():
            recordable.save(saved, where / "consolidated")
        recordable.save(
            saved | {"optimizer": saved["optimizer"].state_dict(), "scheduler": None}, where / "bare"
        )
    dist.barrier()
    with heard():
        recordable.restore(live := build(2), where / "consolidated")
        recordable.restore(other := build(3), where / "bare", exclude=["scheduler"])
    assert own_contents(other) == own_contents(saved)
    assert own_contents(stages.train(live)) == own_contents(stages.train(saved))


def test_without_a_collective_zero_takes_a_folder_for_each_rank_or_consolidation(tmp_path):
    on_ranks(2, each_rank_alone, tmp_path)


def consolidated_earlier(where, optimizer_class, settings, is_copied):
    """Return the warnings of rank 0's saves: straight after each consolidation, and two steps later."""
    model = stages.Model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class, lr=0.01, **settings)
    state, warnings = {"model": model, "optimizer": optimizer}, []

    def save_on_rank0():
        with heard() as said:
            if dist.get_rank() == 0:
                recordable.save(state, where)
        warnings.append(re.findall("optimizer (.*) changed since its `consolidate_state_dict`", str(said)))

    for _ in range(2):  # The first consolidation finds no state yet.
        optimizer.consolidate_state_dict(to=0)
        if is_copied:  # As it is from a GPU.
            optimizer._all_state_dicts = copy.deepcopy(optimizer._all_state_dicts)
        save_on_rank0()
        stages.train(state)
        save_on_rank0()
    return warnings


@pytest.mark.parametrize(
    ("optimizer_class", "settings", "is_copied"),
    [(torch.optim.AdamW, {}, False), (torch.optim.SGD, {"momentum": 0.9}, True)],
)
def test_saving_zero_warns_if_it_has_stepped_since_it_was_consolidated(
    tmp_path, optimizer_class, settings, is_copied
):
    on_rank0, _ = on_ranks(2, consolidated_earlier, tmp_path, optimizer_class, settings, is_copied)
    assert on_rank0 == [[], ["has"], [], ["has" if is_copied else "may have"]]


def unfrozen_late(where):
    early, late = torch.ones(8, requires_grad=True), torch.ones(4, requires_grad=True)
    optimizer = ZeroRedundancyOptimizer([early, late], torch.optim.Adam)
    for trained in ([early], [early, late]):
        torch.cat(trained).sum().backward()
        optimizer.step()
    optimizer.consolidate_state_dict(to=0)
    with heard() as said:
        if dist.get_rank() == 0:
            recordable.save({"weights": [early, late], "optimizer": optimizer}, where)
    return [each for each in said if "consolidate" in each]


def test_lower_step_counts_alone_do_not_prove_that_zero_has_changed(tmp_path):
    (warning,), _ = on_ranks(2, unfrozen_late, tmp_path)
    assert "may have changed" in warning and "harmless if their parameters have skipped steps" in warning


def by_hand(where, seed, has_all_parameters):
    """Each rank keeps the moments of every n-th parameter, in an optimizer over those or over all."""
    torch.manual_seed(0)
    model = stages.Model()
    own = list(model.parameters())[dist.get_rank() :: dist.get_world_size()]
    optimizer = torch.optim.Adam(model.parameters() if has_all_parameters else own, lr=0.0)
    state = {"model": model, "optimizer": optimizer}
    with quiet():
        if seed:
            assert recordable.restore(state, where, distributed=True) == RestoreReport()
        else:
            for parameter in own:
                parameter.grad = parameter.detach() + 1
            optimizer.step()
            recordable.save(state, where, distributed=True)
    return {name: each for name, each in contents(state).items() if each[1]}


@pytest.mark.parametrize("has_all_parameters", [False, True])
def test_state_that_only_some_ranks_have_goes_back_to_those(tmp_path, has_all_parameters):
    saved = on_ranks(2, by_hand, tmp_path, 0, has_all_parameters)
    assert on_ranks(2, by_hand, tmp_path, 1, has_all_parameters) == saved
    resharded = on_ranks(3, by_hand, tmp_path, 1, has_all_parameters)
    assert pooled(resharded) == pooled(saved) == contents(recordable.load(tmp_path, trusted=["tests"]))
    assert [len(each) == len(pooled(saved)) for each in resharded] == [has_all_parameters] * 3
