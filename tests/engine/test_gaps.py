import functools
import multiprocessing
import threading
import types
import warnings

import pytest
import torch
from torch import nn

import recordable
from tests.codecs import kinds
from tests.codecs.likeness import NOTHING_TO_REPORT, assert_same, copy_of, restored

pytestmark = pytest.mark.filterwarnings("ignore:Saved without")


def gappy():
    net = kinds.Net(act=lambda x: x.relu())
    net.head.lock = threading.Lock()
    return {"model": net.eval(), "step": 3}


@pytest.fixture
def saved(tmp_path):
    recordable.save(state := gappy(), tmp_path)
    return state


def test_one_warning_names_every_gap_and_blames_the_callers_line(tmp_path):
    with pytest.warns(UserWarning, match=r"model/head/lock.*model/act \(it is a lambda\)") as caught:
        recordable.save(gappy(), tmp_path)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("make", "pickle_fallback", "remedy"),
    [
        (lambda _: [threading.Lock(), lambda: 0], False, " Use named functions, or pickle_fallback=True."),
        (lambda _: threading.Lock(), False, " Try pickle_fallback=True."),
        (lambda _: threading.Lock(), True, ""),
        (lambda _: multiprocessing.Pipe(), False, ""),
        (recordable.Run, False, ""),
    ],
)
def test_the_warning_advises_only_what_can_help(make, pickle_fallback, remedy, tmp_path):
    layer = nn.Linear(1, 1)
    layer.extra = make(tmp_path)
    with pytest.warns(UserWarning, match="Saved without") as caught:
        recordable.dumps(layer, pickle_fallback=pickle_fallback)
    assert str(caught[0].message).endswith(f"in `provide=`.{remedy}")


def test_load_lists_every_gap_that_is_not_provided(saved, tmp_path):
    with pytest.raises(recordable.RebuildError, match=r"(?s)model/head/lock.*model/act.*provide="):
        recordable.load(tmp_path)
    with pytest.raises(recordable.RebuildError) as caught:
        recordable.load(tmp_path, provide={"model/act": torch.relu})
    assert "model/head/lock" in str(caught.value) and "model/act" not in str(caught.value)


@pytest.mark.parametrize(
    ("at", "provide"),
    [
        (None, {"model/act": torch.relu, ("model", "head", "lock"): None}),
        ("model", {"model/act": torch.relu, "head/lock": None}),
        (None, {"model": gappy()["model"]}),
    ],
    ids=["by path", "below at", "from a live object"],
)
def test_provide_fills_the_gaps(at, provide, saved, tmp_path):
    loaded, inputs = recordable.load(tmp_path, at=at, provide=provide), torch.rand(2, 4)
    assert torch.equal((loaded if at else loaded["model"])(inputs), saved["model"](inputs))


def test_the_empty_path_provides_for_the_root():
    saved, provided = (torch.fx.symbolic_trace(nn.Sequential(nn.Linear(1, 1))) for _ in range(2))
    assert_same(saved.state_dict(), copy_of(saved, provide={"": provided}).state_dict())


def test_providing_for_no_gap_is_an_error(saved, tmp_path):
    with pytest.raises(recordable.NotFoundError, match=r"model/akt.*model/act"):
        recordable.load(tmp_path, provide={"model/akt": torch.relu})


def test_providing_for_what_is_stored_after_all_only_warns():
    """A later release may store what was a gap, and the program that provides it has to keep working."""
    with pytest.warns(UserWarning, match="'forward'.*It is not used"):
        assert copy_of(nn.Linear(1, 2), provide={"forward": torch.relu}).out_features == 2


def test_a_part_without_gaps_loads_by_itself(saved, tmp_path):
    assert_same(saved["model"].encoder, recordable.load(tmp_path, at="model/encoder"))


def test_restore_keeps_the_live_values_of_gaps(saved, tmp_path):
    live = gappy()
    act = live["model"].act
    assert recordable.restore(live, tmp_path) == NOTHING_TO_REPORT
    assert live["model"].act is act and torch.equal(live["model"].head.bias, saved["model"].head.bias)


def test_any_object_with_a_state_dict_may_have_gaps(tmp_path):
    saved, live = kinds.Counter(lambda: 1), kinds.Counter(print)
    saved.count = 4
    restored(live, saved, tmp_path)
    assert (live.count, live.on_change) == (4, print)
    assert recordable.load(tmp_path, provide={"on_change": len}).count == 4


def test_a_lambda_in_a_partial_makes_the_whole_partial_the_gap():
    module = nn.Module()
    module.act = functools.partial(kinds.double, lambda: 0)
    assert copy_of(module, provide={"act": abs}).act is abs


def test_a_gap_in_a_named_tuple_is_taken_from_a_provided_one():
    module = nn.Module()
    module.pair = kinds.Point(1, lambda: 0)
    assert copy_of(module, provide={"pair": kinds.Point(2, abs)}).pair == (1, abs)


def test_a_tensor_first_met_inside_a_gap_is_still_stored_elsewhere():
    module, tensor = nn.Module(), torch.rand(3)
    module.first = functools.partial(kinds.double, tensor, lambda: 0)
    module.second = tensor
    assert torch.equal(copy_of(module, provide={"first": None}).second, tensor)


def test_a_config_first_met_inside_a_gap_leaves_no_folder_behind(tmp_path):
    from pyhocon import ConfigFactory

    module = nn.Module()
    module.first = functools.partial(kinds.double, ConfigFactory.parse_string("a = 1"), lambda: 0)
    recordable.save(module, tmp_path)
    assert not list(tmp_path.rglob("config.conf"))


def test_pickle_fallback_stores_what_would_be_a_gap_and_loading_it_must_be_allowed():
    scale = torch.tensor(3.0)
    net = kinds.Net(act=lambda x: x * scale).eval()
    data, inputs = recordable.dumps({"net": net, "scale": scale}, pickle_fallback=True), torch.rand(2, 4)
    with pytest.raises(recordable.UntrustedError, match=r"net/act.*allow_pickle"):
        recordable.loads(data)
    loaded = recordable.loads(data, allow_pickle=True)
    assert torch.equal(loaded["net"](inputs), net(inputs))
    assert loaded["net"].act.__closure__[0].cell_contents is loaded["scale"]


def test_a_method_bound_from_a_partial_is_a_gap(tmp_path):
    layer = nn.Linear(1, 1)
    layer.forward = types.MethodType(functools.partial(lambda self, x, gain: gain * x, gain=2), layer)
    recordable.save(layer, tmp_path)
    assert [path.split("/")[0] for path in recordable.inspect(tmp_path).gaps] == ["forward"]
    assert recordable.restore(layer, tmp_path) == NOTHING_TO_REPORT


def test_a_pipe_is_never_stored_as_its_file_descriptor(tmp_path):
    first, second = multiprocessing.Pipe()
    with pytest.warns(UserWarning, match="Saved without pipe .it is a connection to another process"):
        recordable.dumps({"pipe": first})
    with pytest.warns(UserWarning, match="Saved without pipe"):
        recordable.save(types.SimpleNamespace(pipe=first, count=3), tmp_path)
    live, descriptor = types.SimpleNamespace(pipe=second, count=0), second.fileno()
    recordable.restore(live, tmp_path)
    assert (live.pipe, second.fileno(), live.count) == (second, descriptor, 3)


def test_a_restore_keeps_a_pipe_that_release_1_0_stored(tmp_path):
    stale = type("Connection", (), {"__module__": "multiprocessing.connection"})()
    vars(stale).update(_handle=999, _readable=True, _writable=True)
    with warnings.catch_warnings(action="ignore"):
        recordable.save({"pipe": stale}, tmp_path)
    first, second = multiprocessing.Pipe()
    recordable.restore({"pipe": first}, tmp_path)
    first.send("still open")
    assert second.recv() == "still open"
