import copy
import warnings

import pytest
import torch
from torch import nn

import recordable
from tests.codecs import kinds, trainers
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, copy_of, restored


def job(kind=torch.optim.Adam, steps=2, **keywords):
    model = kinds.Net()
    return {"model": model, "optimizer": kinds.stepped(model, kind, steps, **keywords)}


def assert_continues_alike(first, second):
    for state in (first, second):
        kinds.take_step(state["optimizer"])
    assert_same(first["optimizer"].state_dict()["state"], second["optimizer"].state_dict()["state"])
    assert_same(first["model"].state_dict(), second["model"].state_dict())


@pytest.mark.parametrize("keywords", [{}, {"fused": True}, {"amsgrad": True, "foreach": True}], ids=str)
def test_a_stepped_adam_restores_into_one_that_never_stepped(keywords, tmp_path):
    saved, live = job(**keywords), job(steps=0, **keywords)
    assert restored(live, saved, tmp_path) == NOTHING_TO_REPORT
    assert_same(saved["optimizer"].state_dict(), live["optimizer"].state_dict())
    assert_continues_alike(saved, live)


def test_an_unstepped_optimizer_clears_the_state_of_a_stepped_one(tmp_path):
    saved, live = job(steps=0), job()
    restored(live, saved, tmp_path)
    assert_continues_alike(saved, live)


@pytest.mark.parametrize("name", trainers.OPTIMIZERS)
def test_a_key_that_the_saved_groups_lack_gets_its_default(name, tmp_path):
    saved, live = trainers.with_optimizer(name), trainers.with_optimizer(name)
    group = saved["optimizer"].param_groups[0]
    expected, key = dict(group), next(each for each in ("maximize", "history_size", "eps") if each in group)
    del group[key], saved["optimizer"].defaults[key]
    restored(live, saved, tmp_path)
    for state in (live, recordable.load(tmp_path)):
        assert state["optimizer"].param_groups[0][key] == expected[key]
        trainers.train(state, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_sequential_lr_gives_the_same_rates_with_the_entries_in_either_order(order, tmp_path):
    def make():
        return dict(list(trainers.with_scheduler("SequentialLR").items())[::order])

    for steps in (0, 5, 6, 8):
        saved, live = make(), make()
        trainers.train(saved, steps)
        restored(live, saved, tmp_path)
        loaded = recordable.load(tmp_path)
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings(
                "ignore", "The epoch parameter"
            )  # An older SequentialLR passes it itself.
            assert trainers.train(saved, 9) == trainers.train(live, 9) == trainers.train(loaded, 9)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["StepLR"] * 2, "1 schedulers.*has 2"), (["ExponentialLR"], "StepLR.*ExponentialLR")],
)
def test_a_chain_of_other_schedulers_is_a_mismatch(names, message, tmp_path):
    def chain(names):
        optimizer = torch.optim.SGD([torch.ones(1)])
        return trainers.SCHEDULERS["ChainedScheduler"]([trainers.SCHEDULERS[n](optimizer, 1) for n in names])

    with pytest.raises(recordable.MismatchError, match=message):
        restored(chain(names), chain(["StepLR"]), tmp_path)


def test_a_loaded_scheduler_points_to_the_loaded_optimizer_and_that_to_the_model():
    loaded = copy_of(trainers.with_scheduler("OneCycleLR"))
    assert loaded["scheduler"].optimizer is loaded["optimizer"]
    assert loaded["optimizer"].param_groups[0]["params"][0] is loaded["model"][0].weight


def test_a_lambda_schedule_warns_once_restores_and_names_its_gap(tmp_path):
    def make():
        state = trainers.with_optimizer("SGD")
        return state | {"scheduler": torch.optim.lr_scheduler.LambdaLR(state["optimizer"], lambda n: 0.9**n)}

    saved, live = make(), make()
    trainers.train(saved, 3)
    with pytest.warns(UserWarning, match="scheduler/lr_lambdas/0.*lambda") as caught:
        restored(live, saved, tmp_path)
    assert len(caught) == 1
    with pytest.raises(recordable.RebuildError, match="scheduler/lr_lambdas/0"):
        recordable.load(tmp_path)
    loaded = recordable.load(tmp_path, provide={"scheduler/lr_lambdas/0": trainers.decay})
    assert trainers.train(saved, 3) == trainers.train(live, 3) == trainers.train(loaded, 3)


def test_state_follows_its_parameter_when_the_groups_list_them_in_another_order(tmp_path):
    saved, model = job(), kinds.Net()
    live = {"optimizer": torch.optim.Adam(list(model.parameters())[::-1]), "model": model}
    restored(live, saved, tmp_path)
    for theirs, ours in zip(saved["model"].parameters(), model.parameters(), strict=True):
        assert_same(saved["optimizer"].state[theirs], live["optimizer"].state[ours])


def test_groups_that_hold_other_parameters_of_the_model_are_a_mismatch(tmp_path):
    def make(order):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        groups = [{"params": layer.parameters()} for layer in model[::order]]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    with pytest.raises(recordable.MismatchError, match="other parameters"):
        restored(make(1), make(-1), tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.optim.SGD(kinds.Net().parameters()), "Adam, but the target has SGD"),
        (lambda: torch.optim.Adam(kinds.Net().head.parameters()), r"groups of \[6\]"),
        (lambda: torch.optim.Adam(kinds.Net(classes=9).parameters()), r"shape \[3, 4\]"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_a_mismatch(make, message, tmp_path):
    with pytest.raises(recordable.MismatchError, match=message):
        restored(make(), job(), tmp_path, at="optimizer")


def test_an_optimizer_restored_alone_leaves_its_parameters_as_they_are(tmp_path):
    saved, live = job(), job(steps=0)
    before = copy.deepcopy(live["model"].state_dict())
    restored(live, saved, tmp_path, only=["optimizer"])
    assert_same(before, live["model"].state_dict())
    assert_same(saved["optimizer"].state_dict(), live["optimizer"].state_dict())


def test_state_keeps_its_dtype_and_strings_although_torch_would_cast_them(tmp_path):
    saved, live = job(), job(steps=0)
    for state in (saved, live):
        state["model"].bfloat16()
    saved["optimizer"].state[saved["model"].head.bias].update(phase="warm", count=torch.arange(3))
    restored(live, saved, tmp_path)
    assert_same(saved["optimizer"].state_dict(), live["optimizer"].state_dict())


def test_a_tensor_rate_is_filled_in_place(tmp_path):
    rate = torch.tensor(0.5)
    live = job(steps=0, lr=rate)
    restored(live, job(lr=torch.tensor(0.25)), tmp_path)
    assert live["optimizer"].param_groups[0]["lr"] is rate and rate == 0.25


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer and shares its groups, as SAM and its like do."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


def test_an_optimizer_inside_another_still_shares_its_groups_after_load():
    saved = job(Lookahead)
    loaded = copy_of(saved)
    assert loaded["optimizer"].param_groups is loaded["optimizer"].inner.param_groups
    assert_continues_alike(saved, loaded)


def test_an_optimizers_hooks_survive():
    saved = job()
    saved["optimizer"].register_step_post_hook(count_steps)
    loaded = copy_of(saved)["optimizer"]
    kinds.take_step(loaded)
    assert loaded.counted == 1


def count_steps(optimizer, arguments, keywords):
    optimizer.counted = getattr(optimizer, "counted", 0) + 1
