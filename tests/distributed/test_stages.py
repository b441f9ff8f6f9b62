"""Pipeline stages make one model in the checkpoint, which can be cut anew."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.tensor import DTensor

import recordable
from recordable import RestoreReport
from tests.distributed import stages
from tests.distributed.launch import on, on_ranks
from tests.distributed.stages import contents, heard, pooled, quiet


def by_layer(model):
    """Layer-wise decay of the rate: each stage has other groups, and not as many."""
    parts = [
        (0, model.embed),
        *((int(name) + 1, each) for name, each in model.layers.items()),
        (13, model.head),
    ]
    return [{"params": list(part.parameters()), "lr": 0.001 * (1 + depth)} for depth, part in parts if part]


MANNERS = {"usual": {}, "identity": {"placeholder": nn.Identity}, "by layer": {"groups": by_layer}}


def save(count, where, manner="usual"):
    state = stages.train(stages.build(count, seed=0, **MANNERS[manner]))
    with quiet():
        recordable.save(state, where, distributed=dist.is_initialized())
    return contents(state)


def restore(count, where, manner="usual"):
    state = stages.build(count, seed=1, **MANNERS[manner])
    names = list(state["model"].state_dict())
    with quiet():
        assert recordable.restore(state, where, distributed=dist.is_initialized()) == RestoreReport()
    assert list(state["model"].state_dict()) == names
    assert set(map(id, state["optimizer"].state)) == set(map(id, state["model"].parameters()))
    return contents(state), contents(stages.train(state))


@pytest.mark.parametrize(
    ("saved_on", "saved_stages", "restored_on", "restored_stages", "manner"),
    [
        (4, 2, 3, 3, "usual"),
        (0, 1, 4, 2, "usual"),
        (3, 3, 3, 1, "identity"),
        (2, 2, 4, 4, "identity"),
        (4, 2, 4, 4, "by layer"),
        (0, 1, 3, 3, "by layer"),
    ],
)
def test_stages_restore_into_other_stages_and_into_one_process_and_train_on(
    tmp_path, saved_on, saved_stages, restored_on, restored_stages, manner
):
    saved = pooled(on(saved_on, save, saved_stages, tmp_path, manner))
    unbroken = stages.train(stages.build(1, seed=0, **MANNERS[manner]))
    assert saved == contents(unbroken)
    expected = saved, contents(stages.train(unbroken))
    results = on(restored_on, restore, restored_stages, tmp_path, manner)
    assert tuple(map(pooled, zip(*results, strict=True))) == expected
    assert restore(1, tmp_path, manner) == expected

    recordable.verify(tmp_path)
    with quiet():
        loaded = recordable.load(tmp_path, trusted=["tests"])
    assert (contents(loaded), contents(stages.train(loaded))) == expected
    assert torch.equal(loaded["model"](stages.TOKENS), unbroken["model"](stages.TOKENS))


def test_the_checkpoint_of_stages_is_that_of_the_whole_model(tmp_path):
    on_ranks(4, save, 2, tmp_path / "stages")
    save(1, tmp_path / "whole")
    ours, theirs = (recordable.load(tmp_path / name, plain=True) for name in ("stages", "whole"))
    assert list(ours["model"]) == list(theirs["model"])
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)
    assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]
    assert recordable.inspect(tmp_path / "stages").classes == recordable.inspect(tmp_path / "whole").classes


def save_interleaved(where):
    torch.manual_seed(0)
    model = stages.Model()
    for number in range(1 - dist.get_rank(), stages.LAYERS, 2):
        del model.layers[str(number)]
    delattr(model, "embed" if dist.get_rank() else "head")
    setattr(model, "embed" if dist.get_rank() else "head", None)  # Now a plain attribute.
    recordable.save(
        {"model": model, "optimizer": torch.optim.SGD(model.parameters())}, where, distributed=True
    )


def test_interleaved_stages_load_with_their_layers_in_order(tmp_path):
    on_ranks(2, save_interleaved, tmp_path)
    loaded = recordable.load(tmp_path, trusted=["tests"])
    torch.manual_seed(0)
    assert torch.equal(loaded["model"](stages.TOKENS), stages.Model()(stages.TOKENS))
    assert list(map(id, loaded["optimizer"].param_groups[0]["params"])) == list(
        map(id, loaded["model"].parameters())
    )


class Application:
    """The wrapper that users of torch.distributed.checkpoint write."""

    def __init__(self, state, is_flat):
        self.optimizer, self.model, self.is_flat = state["optimizer"], state["model"], is_flat

    def state_dict(self):
        options = dcp.StateDictOptions(flatten_optimizer_state_dict=self.is_flat)
        return dict(
            zip(
                ("model", "optim"),
                dcp.get_state_dict(self.model, self.optimizer, options=options),
                strict=True,
            )
        )

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        options = dcp.StateDictOptions(flatten_optimizer_state_dict=self.is_flat)
        dcp.set_state_dict(self.model, self.optimizer, **parts, options=options)


def save_application(count, where, is_flat):
    state = stages.train(stages.build(count, seed=0))
    with quiet():
        recordable.save({"app": Application(state, is_flat)}, where, distributed=dist.is_initialized())
    return contents(state)


def restore_application(count, where, is_flat):
    state = stages.build(count, seed=1)
    with quiet():
        recordable.restore({"app": Application(state, is_flat)}, where, distributed=dist.is_initialized())
    for parameter, moments in state["optimizer"].state.items():
        assert isinstance(moments["exp_avg"], DTensor) == isinstance(parameter, DTensor)
    return contents(state)


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_stateful_wrapper_gets_just_its_own_stages_keys(tmp_path, is_flat):
    saved = pooled(on_ranks(4, save_application, 2, tmp_path / "stages", is_flat))
    assert pooled(on_ranks(3, restore_application, 3, tmp_path / "stages", is_flat)) == saved
    assert restore_application(1, tmp_path / "stages", is_flat) == saved
    assert contents(vars(recordable.load(tmp_path / "stages", trusted=["tests"])["app"])) == saved
    save_application(1, tmp_path / "whole", is_flat)
    assert pooled(on_ranks(4, restore_application, 2, tmp_path / "whole", is_flat)) == saved


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.is_last, self.seen = nn.Linear(2, 2), False, 0


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.is_last, self.seen = nn.Linear(2, 2), True, 0


def resume_with_flags(where):
    build = Last if dist.get_rank() else First
    with quiet(), recordable.Run(where, distributed=True) as run:
        run.resume(saved := {"model": build()})
        run.save(1, saved)
        run.resume({"model": build()})
        assert run.report == RestoreReport()
        saved["model"].seen = 10 + dist.get_rank()
        run.save(2, saved)
        run.resume(live := {"model": build()}, attributes=True)
    return live["model"].is_last, live["model"].seen


def test_a_stage_keeps_its_own_class_and_flags_and_load_says_that_it_has_the_firsts(tmp_path):
    assert on_ranks(2, resume_with_flags, tmp_path) == [(False, 10), (True, 11)]
    with pytest.warns(UserWarning, match="do not agree on model/is_last, model/seen, the class of model"):
        loaded = recordable.load(tmp_path / "step-000002", trusted=["tests"])
    assert list(loaded["model"].state_dict()) == ["body.weight", "body.bias", "head.weight", "head.bias"]
    assert "tests.distributed.test_stages.Last" in recordable.inspect(tmp_path / "step-000002").classes


def judge_over_all_ranks(where):
    def without_a_layer():
        model = stages.build(2, seed=1)["model"]
        if "7" in model.layers:
            del model.layers["7"]
        return model

    with pytest.raises(
        recordable.MismatchError, match="layers/7/linear/weight: stored, but not in the target"
    ):
        recordable.restore(without_a_layer(), where, at="model", distributed=True)
    with heard():
        report = recordable.restore(without_a_layer(), where, at="model", strict=False, distributed=True)
    assert {path.split("/")[1] for path in report.unexpected} == {"7"}

    state = stages.build(2, seed=1)
    before = contents(state)
    recordable.restore(state, where, only=["model/head", "model/layers.0.*.weight"], distributed=True)
    with pytest.raises(recordable.NotFoundError, match="'model/tail'"):
        recordable.restore(state, where, only=["model/head", "model/tail"], distributed=True)
    return [name for name, value in contents(state).items() if value != before[name]]


def test_strict_and_selectors_are_judged_over_all_ranks_together(tmp_path):
    save(1, tmp_path)
    changed = [["layers.0.linear.weight", "layers.0.norm.weight"], ["head.weight", "head.bias"]]
    assert on_ranks(2, judge_over_all_ranks, tmp_path) == changed


def save_traced_stage(where, seed, saves):
    from torch.distributed.pipelining import SplitPoint, pipeline

    torch.manual_seed(seed)
    pipe = pipeline(stages.Model(), (stages.TOKENS,), split_spec={f"layers.{3 + seed}": SplitPoint.BEGINNING})
    module = pipe.get_stage_module(dist.get_rank())
    state = {"model": module, "optimizer": torch.optim.AdamW(module.parameters())}
    with heard():
        if saves:
            recordable.save(stages.train(state), where, distributed=True)
        else:
            assert recordable.restore(state, where, distributed=True) == RestoreReport()
    return contents(state)


def test_stages_that_torch_has_traced_restore_at_another_split_and_into_the_whole_model(tmp_path):
    saved = pooled(on_ranks(2, save_traced_stage, tmp_path, 0, True))
    assert pooled(on_ranks(2, save_traced_stage, tmp_path, 2, False)) == saved
    model = stages.Model()
    with heard():
        recordable.restore(
            state := {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, tmp_path
        )
    assert contents(state) == saved
