"""Dots and stars in selectors, which count only if a selector matches nothing as it stands."""

import pytest
import torch
from torch import nn

import recordable
from recordable import NotFoundError, Run


def blocks(value):
    model = nn.ModuleDict(
        {"h": nn.ModuleList(nn.ModuleDict({"attn": nn.Linear(1, 1), "mlp": nn.Linear(1, 1)}) for _ in "ab")}
    )
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def filled(weights):
    return [name for name, value in weights.items() if value.item() == 1]


ATTENTION = ["h.0.attn.weight", "h.0.attn.bias", "h.1.attn.weight", "h.1.attn.bias"]


@pytest.mark.parametrize("stored_as", [lambda model: model, nn.Module.state_dict])
@pytest.mark.parametrize("target_as", [lambda model: model, nn.Module.state_dict])
@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"only": ["h/*/attn"]}, ATTENTION),
        ({"only": ["h.*.attn"]}, ATTENTION),
        ({"exclude": ["h/*/mlp"]}, ATTENTION),
        ({"only": ["h.1.mlp.bias"]}, ["h.1.mlp.bias"]),
        ({"only": ["h.0"], "exclude": ["*/*/*/bias"]}, ["h.0.attn.weight", "h.0.mlp.weight"]),
    ],
)
def test_restore_takes_dots_and_stars(tmp_path, stored_as, target_as, keywords, expected):
    if stored_as is not target_as and target_as is nn.Module.state_dict:
        stored_as = target_as  # A module does not fit a dict.
    recordable.save({"model": stored_as(blocks(1))}, tmp_path)
    recordable.restore(target_as(live := blocks(0)), tmp_path, at="model", **keywords)
    assert filled(live.state_dict()) == expected


def test_a_key_with_a_dot_or_a_star_is_meant_before_the_pattern(tmp_path):
    def state(value):
        return {"a.b": value, "a": {"b": value}, "*": value}

    recordable.save(state(1), tmp_path)
    recordable.restore(live := state(0), tmp_path, only=["a.b", "*"])
    assert live == {"a.b": 1, "a": {"b": 0}, "*": 1}
    assert recordable.load(tmp_path, only=["a.b", "*"]) == {"a.b": 1, "*": 1}


@pytest.mark.parametrize("selector", [("h", "*"), ("h.0",), "h/*/ffn", "h.2"])
@pytest.mark.parametrize("keyword", ["only", "exclude"])
def test_a_tuple_stays_literal_and_a_pattern_must_match(tmp_path, keyword, selector):
    recordable.save(blocks(1), tmp_path)
    with pytest.raises(NotFoundError):
        recordable.restore(live := blocks(0), tmp_path, **{keyword: [selector]})
    assert not filled(live.state_dict())


def test_at_must_match_exactly_one(tmp_path):
    recordable.save({"model": blocks(1)}, tmp_path)
    for at in ("model.h.1.mlp", "*/h/1/mlp"):
        recordable.restore(live := nn.Linear(1, 1), tmp_path, at=at)
        assert live.bias.item() == recordable.load(tmp_path, at=at).bias.item() == 1
    for read in (recordable.load, lambda *where, at: recordable.restore(live, *where, at=at)):
        with pytest.raises(NotFoundError, match="matches model/h/0/mlp, model/h/1/mlp"):
            read(tmp_path, at="model/h/*/mlp")


def test_load_narrows_a_mapping_by_a_pattern(tmp_path):
    folds = {name: {"score": index, "weights": torch.ones(1)} for index, name in enumerate("ab")}
    recordable.save({"folds": folds, "flat": blocks(1).state_dict()}, tmp_path)
    assert recordable.load(tmp_path, only=["folds/*/score"]) == {
        "folds": {"a": {"score": 0}, "b": {"score": 1}}
    }
    assert list(recordable.load(tmp_path, at="flat", only=["h.*.attn"])) == ATTENTION


def test_resume_takes_them_too(tmp_path):
    Run(tmp_path).save(1, {"model": blocks(1)})
    Run(tmp_path).resume({"model": (live := blocks(0))}, exclude=["model.h.*.mlp"])
    assert filled(live.state_dict()) == ATTENTION
