"""`rename` maps stored paths to live ones, and an optimizer's state follows."""

import dataclasses
import pathlib
import types

import pytest
import torch
from torch import nn

import recordable
from recordable import MismatchError, NotFoundError, RestoreReport, Run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Net(nn.Module):
    """Has a submodule for each keyword. A number stands for a layer with that weight."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else layer(part))


def layer(value):
    linear = nn.Linear(1, 1, bias=False)
    nn.init.constant_(linear.weight, value)
    return linear


def weights(module):
    return {name.removesuffix(".weight"): each.item() for name, each in module.state_dict().items()}


def trained(model):
    """Each weight's first moment is a tenth of it."""
    optimizer = torch.optim.Adam(model.named_parameters(), lr=0)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def fresh(model):
    return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters(), lr=0)}


def moments(state):
    found = {name: state["optimizer"].state.get(each) for name, each in state["model"].named_parameters()}
    return {
        name.removesuffix(".weight"): each and round(each["exp_avg"].item() * 10)
        for name, each in found.items()
    }


def stack(name, *values):
    return Net(h=nn.ModuleList(Net(mlp=Net(**{name: value})) for value in values))


CASES = {
    "one layer": (lambda: Net(a=1, b=2), lambda: Net(c=0, b=0), {"a": "c"}, {"c": 1, "b": 2}),
    "a swap": (lambda: Net(a=1, b=2), lambda: Net(a=0, b=0), {"a": "b", "b": "a"}, {"a": 2, "b": 1}),
    "stars": (
        lambda: stack("c_fc", 1, 2),
        lambda: stack("up", 0, 0),
        {"h/*/mlp/c_fc": "h/*/mlp/up"},
        {"h.0.mlp.up": 1, "h.1.mlp.up": 2},
    ),
    "dots": (
        lambda: stack("c_fc", 1, 2),
        lambda: stack("up", 0, 0),
        {"h.*.mlp.c_fc": "h.*.mlp.up"},
        {"h.0.mlp.up": 1, "h.1.mlp.up": 2},
    ),
    "into a wrapper": (
        lambda: Net(a=1, b=2),
        lambda: Net(base_model=Net(model=Net(a=0, b=0))),
        {"": "base_model/model"},
        {"base_model.model.a": 1, "base_model.model.b": 2},
    ),
    "out of a wrapper": (
        lambda: Net(net=Net(a=1, b=2)),
        lambda: Net(b=0, a=0),
        {"net": ""},
        {"a": 1, "b": 2},
    ),
    "below itself": (
        lambda: Net(q=1, k=2),
        lambda: Net(q=Net(base_layer=0), k=0),
        {"q": "q/base_layer"},
        {"q.base_layer": 1, "k": 2},
    ),
    "the longest rule wins": (
        lambda: Net(old=Net(a=1, b=2)),
        lambda: Net(new=Net(a=0), head=0),
        {"old": "new", "old/b": "head"},
        {"new.a": 1, "head": 2},
    ),
    "two become one": (
        lambda: Net(x=Net(a=1), y=Net(b=2)),
        lambda: Net(x=Net(b=0, a=0)),
        {"y": "x"},
        {"x.a": 1, "x.b": 2},
    ),
    "positions": (
        lambda: nn.Sequential(layer(1), layer(2), nn.ReLU()),
        lambda: nn.Sequential(layer(0), nn.ReLU(), layer(0)),
        {"1": "2", "2": "1"},
        {"0": 1, "2": 2},
    ),
    "a weight alone": (
        lambda: Net(a=1, b=2),
        lambda: Net(a=0, b=0),
        {"a/weight": "b/weight", "b/weight": "a/weight"},
        {"a": 2, "b": 1},
    ),
}


@pytest.mark.parametrize(
    "stored_as", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"]
)
@pytest.mark.parametrize("case", CASES)
def test_weights_arrive_under_their_new_names(tmp_path, case, stored_as):
    old, new, rename, expected = CASES[case]
    recordable.save({"model": stored_as(old())}, tmp_path)
    report = recordable.restore(live := new(), tmp_path, at="model", rename=rename)
    assert weights(live) == expected and report == RestoreReport()


@pytest.mark.parametrize("case", CASES)
def test_the_keys_of_a_live_state_dict_are_renamed_to(tmp_path, case):
    old, new, rename, expected = CASES[case]
    recordable.save(old().state_dict(), tmp_path)
    recordable.restore((live := new()).state_dict(), tmp_path, rename=rename)
    assert weights(live) == expected


@pytest.mark.parametrize("as_state_dicts", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_optimizer_state_follows(tmp_path, case, as_state_dicts):
    old, new, rename, expected = CASES[case]
    saved = trained(old())
    Run(tmp_path).save(
        1, {name: each.state_dict() if as_state_dicts else each for name, each in saved.items()}
    )
    rename = {f"model/{stored}": f"model/{live}" for stored, live in rename.items()}
    Run(tmp_path).resume(state := fresh(new()), rename=rename)
    assert weights(state["model"]) == moments(state) == expected
    assert state["optimizer"].param_groups[0]["param_names"] == list(state["model"].state_dict())


def test_a_new_adapter_starts_with_no_state_and_is_reported(tmp_path):
    recordable.save(trained(Net(q=1, k=2)), tmp_path)
    state = fresh(Net(q=Net(lora=7, base_layer=0), k=0))
    report = recordable.restore(state, tmp_path, rename={"model/q": "model/q/base_layer"}, strict=False)
    assert weights(state["model"]) == {"q.lora": 7, "q.base_layer": 1, "k": 2}
    assert moments(state) == {"q.lora": None, "q.base_layer": 1, "k": 2}
    assert report.missing == ["model/q/lora/weight", "optimizer/param_groups/0/params/0"]


def test_entries_are_renamed_and_moved_between_containers_and_modules(tmp_path):
    saved = trained(Net(body=1, head=2))
    recordable.save(
        {"net": saved["model"], "opt": saved["optimizer"], "it": 5, "log": {"best": 0.5}}, tmp_path
    )
    body, head = Net(body=0), layer(0)
    optimizer = torch.optim.Adam([head.weight, body.body.weight])
    state = {"model": body, "heads": [head], "optimizer": optimizer, "step": 0, "best": None}
    rename = {"net": "model", "net/head": "heads/0", "opt": "optimizer", "it": "step", "log/best": "best"}
    assert recordable.restore(state, tmp_path, rename=rename) == RestoreReport()
    assert (weights(body), head.weight.item(), state["step"], state["best"]) == ({"body": 1}, 2, 5, 0.5)
    assert optimizer.state[head.weight]["exp_avg"].item() == pytest.approx(0.2)


def test_separate_entries_become_one_module(tmp_path):
    recordable.save({"encoder": Net(a=1), "decoder": Net(a=2).state_dict()}, tmp_path)
    live = Net(encoder=Net(a=0), decoder=Net(a=0))
    recordable.restore({"model": live}, tmp_path, rename={"*": "model/*"})
    assert weights(live) == {"encoder.a": 1, "decoder.a": 2}


@dataclasses.dataclass
class Before:
    lr: float


@dataclasses.dataclass
class After:
    rate: float


def test_attributes_of_plain_objects_are_renamed(tmp_path):
    recordable.save({"config": Before(0.5), "box": types.SimpleNamespace(net=layer(1))}, tmp_path)
    state = {"config": After(0.1), "box": types.SimpleNamespace(model=layer(0))}
    rename = {"config/lr": "config/rate", "box/net": "box/model"}
    recordable.restore(state, tmp_path, rename=rename, aliases={f"{__name__}.Before": After})
    assert state["config"].rate == 0.5 and state["box"].model.weight.item() == 1


def test_a_renamed_module_keeps_its_buffers_and_its_attributes_are_compared(tmp_path):
    norm = nn.BatchNorm1d(1, momentum=0.5)
    norm(torch.tensor([[1.0], [3.0]]))
    recordable.save(Net(bn=norm), tmp_path)
    with pytest.warns(UserWarning, match="norm/momentum"):
        report = recordable.restore(live := Net(norm=nn.BatchNorm1d(1)), tmp_path, rename={"bn": "norm"})
    assert (live.norm.running_mean.item(), live.norm.num_batches_tracked.item()) == (1, 1)
    assert report == RestoreReport(different=["norm/momentum"])
    recordable.restore(live, tmp_path, rename={"bn": "norm"}, attributes=True)
    assert live.norm.momentum == 0.5


class SavesItself(Net, recordable.Recordable):
    def save(self, output_dir):
        torch.save(weights(self), pathlib.Path(output_dir, "weights.pt"))
        return True

    @classmethod
    def load(cls, restore_dir):
        return cls(**torch.load(pathlib.Path(restore_dir, "weights.pt")))


def test_a_module_that_saved_itself_is_renamed_too(tmp_path):
    recordable.save({"model": SavesItself(a=1, b=2)}, tmp_path)
    recordable.restore(live := SavesItself(b=0, c=0), tmp_path, at="model", rename={"a": "c"})
    assert weights(live) == {"b": 2, "c": 1}


def test_selectors_take_the_live_paths(tmp_path):
    recordable.save(Net(a=1, b=2), tmp_path)
    recordable.restore(live := Net(c=0, b=0), tmp_path, rename={"a": "c"}, only=["c"])
    assert weights(live) == {"c": 1, "b": 0}


@pytest.mark.parametrize(
    "stored_as", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"]
)
@pytest.mark.parametrize(
    ("rename", "error", "message"),
    [
        ({"x": "a"}, NotFoundError, "'x': 'a'.* matches nothing"),
        ({"*/scale": "*/weight"}, NotFoundError, "matches nothing"),
        ({"a/weight/x": "a"}, NotFoundError, "matches nothing"),
        ({"a": "b"}, MismatchError, "two stored values at b/weight"),
        ({"*": "a"}, MismatchError, "two stored values at a/weight"),
        ({"a": "c"}, MismatchError, "c/weight: stored, but not in the target"),
        ({"a": "*"}, ValueError, "more stars"),
        ([("a", "b")], TypeError, "is a dict"),
    ],
)
def test_a_bad_rule_changes_nothing(tmp_path, stored_as, rename, error, message):
    recordable.save(stored_as(Net(a=1, b=2)), tmp_path)
    with pytest.raises(error, match=message):
        recordable.restore(live := Net(a=0, b=0), tmp_path, rename=rename)
    assert weights(live) == {"a": 0, "b": 0}


def test_a_rule_cannot_reach_into_what_is_restored_whole(tmp_path):
    recordable.save(trained(Net(a=1)), tmp_path)
    with pytest.raises(NotFoundError):
        recordable.restore(fresh(Net(a=0)), tmp_path, rename={"optimizer/state": "optimizer/other"})
