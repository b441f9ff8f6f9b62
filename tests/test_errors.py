"""Which error is raised for what, and the fields that it carries."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn

import recordable
from recordable.codecs.torch import module_match, optimizer_match, tensors
from recordable.engine import execute
from stores import locate
from tests.cli.commands import files_in, flip_a_bit


class Factored(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["factor", 0] = torch.full([2], 3.0)


def job():
    model = nn.Linear(2, 2)
    return {"model": model, "optimizer": Factored(model.parameters())}


def two_steps(folder):
    run, state = recordable.Run(folder), job()
    run.save(0, state)
    state["optimizer"].step()
    run.save(1000, state)
    return run


@pytest.mark.filterwarnings("error")
def test_optimizer_state_under_a_tuple_is_resumed(tmp_path):
    state = job()
    assert two_steps(tmp_path).resume(state) == 1000
    assert state["optimizer"].state[state["model"].bias]["factor", 0].tolist() == [3, 3]


@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError, IndexError, AttributeError])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (module_match, "saved_weights"),
        (optimizer_match, "pair_slots"),
        (tensors.TensorCodec, "open_memory"),
        (execute, "_resolve"),
        (execute, "unaccounted"),
    ],
)
def test_a_bug_of_ours_is_not_damage_so_resume_gives_up_no_step(bug, owner, name, monkeypatch, tmp_path):
    def fail(*arguments, **keywords):
        raise bug("a bug")

    run = two_steps(tmp_path)
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(recordable.RecordableError, match="a bug") as caught:
        run.resume(job())
    assert not isinstance(caught.value, recordable.CorruptError) and type(caught.value.__cause__) is bug
    assert run.steps() == [0, 1000]


@pytest.mark.parametrize("name", ["decode", "allocate"])
def test_nor_is_one_in_loading(name, monkeypatch, tmp_path):
    recordable.save(job(), tmp_path)
    monkeypatch.setattr(tensors.TensorCodec, name, lambda *arguments: {}["a bug"])
    with pytest.raises(recordable.RebuildError, match="a bug"):
        recordable.load(tmp_path)


def raised(call, *arguments, **keywords):
    with pytest.raises(recordable.RecordableError) as caught:
        call(*arguments, **keywords)
    return caught.value


def test_an_error_names_the_path_in_the_state_and_the_remedy(tmp_path):
    recordable.save({"model": nn.Linear(2, 2)}, tmp_path)
    errors = {
        "a/0": raised(recordable.dumps, {"a": [lambda: 0]}),
        "model/weight": raised(recordable.restore, {"model": nn.Linear(3, 2)}, tmp_path),
        "model/wieght": raised(recordable.load, tmp_path, at="model/wieght"),
    }
    for path, error in errors.items():
        assert error.path == path and str(error).endswith(error.remedy)


def test_an_error_names_the_file_and_the_remedy(tmp_path):
    recordable.save({"w": torch.ones(2)}, tmp_path / "exp")
    (file,) = files_in(locate(tmp_path / "exp"), ".safetensors")
    flip_a_bit(file)
    errors = [
        (file, raised(recordable.load, tmp_path / "exp")),
        (file, raised(recordable.restore, {"w": torch.ones(2)}, tmp_path / "exp")),
        (file, raised(recordable.verify, tmp_path / "exp")),
        (tmp_path / "none", raised(recordable.load, tmp_path / "none")),
        (tmp_path / "exp", raised(recordable.save, [], tmp_path / "exp")),
    ]
    for place, error in errors:
        assert error.file == str(place) and str(error).endswith(error.remedy)


@pytest.mark.parametrize("clone", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_an_error_keeps_its_fields_on_the_way_to_another_process(clone, tmp_path):
    (tmp_path / "file").touch()
    for error in (
        raised(recordable.dumps, {"a": lambda: 0}),
        raised(recordable.load, tmp_path / "none"),
        raised(recordable.save, {}, tmp_path / "file" / "exp"),
    ):
        twin = clone(error)
        assert (type(twin), str(twin)) == (type(error), str(error))
        assert (twin.path, twin.file, twin.remedy) == (error.path, error.file, error.remedy)


def test_the_errors_take_the_arguments_of_their_built_in_bases():
    error = recordable.NotFoundError(2, "No such file", "exp")
    assert (error.errno, error.filename, error.path, error.remedy) == (2, "exp", None, None)
    assert recordable.MismatchError("text", 1).args == ("text", 1)


def test_a_deep_call_stack_is_not_taken_for_damage(tmp_path):
    nested = []
    for _ in range(90):
        nested = [nested]
    recordable.save(nested, tmp_path)

    def load_with(frames_left):
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(len(inspect.stack(0)) + frames_left)
        try:
            recordable.load(tmp_path)
        finally:
            sys.setrecursionlimit(limit)

    with pytest.raises(recordable.RebuildError, match="setrecursionlimit"):
        load_with(80)
