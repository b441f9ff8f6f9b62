import collections
import copy
import gc
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import recordable
from tests import processes
from tests.codecs import kinds
from tests.codecs.likeness import assert_same, copy_of, restored

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*deprecated"),
    pytest.mark.filterwarnings("error:Saved without"),
]


def outputs(module):
    torch.manual_seed(0)
    return module(torch.rand(5, 4))


def assert_same_weights(expected, actual):
    assert_same(dict(expected.state_dict()), dict(actual.state_dict()))


EDITS = {
    "frozen layers": lambda net: net.encoder.requires_grad_(False),
    "a swapped head": lambda net: setattr(net, "head", nn.Sequential(nn.Linear(4, 9), nn.GELU())),
    "changed dropout": lambda net: setattr(net.encoder[2], "p", 0.7),
    "one layer in eval mode": lambda net: net.encoder[1].eval(),
    "a removed layer": lambda net: delattr(net.encoder, "1"),
    "a removed bias": lambda net: setattr(net.head, "bias", None),
    "a new buffer": lambda net: net.register_buffer("cache", torch.rand(2), persistent=False),
    "a layer used twice": lambda net: net.encoder.append(net.encoder[0]),
    "another activation": lambda net: setattr(net, "act", nn.functional.silu),
    "a hook": lambda net: net.head.register_forward_hook(kinds.double_output, always_call=True),
    "a reference to the parent": lambda net: vars(net.head).update(parent=net),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_made_after_construction_survives(edit):
    net = kinds.Net()
    EDITS[edit](net)
    loaded = copy_of(net)
    assert_same(net, loaded)
    assert torch.equal(outputs(net), outputs(loaded))


class Unbuildable(nn.Linear):
    def __init__(self):
        raise AssertionError("the constructor ran")


def test_no_constructor_runs():
    loaded = copy_of(nn.Linear(2, 2), aliases={"torch.nn.modules.linear.Linear": Unbuildable})
    assert type(loaded) is Unbuildable


def test_a_tied_head_is_still_one_parameter_after_load_and_after_restore(tmp_path):
    saved, live = kinds.Tied(), kinds.Tied()
    restored(live, saved, tmp_path)
    for model in (recordable.load(tmp_path), live):
        assert model.head.weight is model.embedding.weight
        assert_same_weights(saved, model)


def test_tied_weights_restore_into_untied_ones_but_different_ones_not_into_tied(tmp_path):
    saved, live = kinds.Tied(), kinds.Tied(tied=False)
    restored(live, saved, tmp_path)
    assert torch.equal(live.head.weight, saved.head.weight) and live.head.weight is not live.embedding.weight
    with pytest.raises(recordable.MismatchError, match="head/weight: tied"):
        restored(saved, kinds.Tied(tied=False), tmp_path)


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_safetensors_reads_the_weights_under_their_state_dict_names(optimizer_first, tmp_path):
    model = nn.ModuleDict({"net": kinds.Net().bfloat16(), "tied": kinds.Tied(), "rnn": nn.LSTM(2, 2)})
    model["conv"] = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    model.net.requires_grad_(False)
    entries = [("model", model), ("optimizer", kinds.stepped(model))]
    recordable.save(dict(entries[:: -1 if optimizer_first else 1]), tmp_path)
    found = {}
    for file in tmp_path.glob("*/model/*/*.safetensors"):
        found |= load_file(file)
    expected = {name: value for name, value in model.state_dict().items() if name != "tied.head.weight"}
    assert_same(sorted(expected.items()), sorted(found.items()))


def test_a_new_hook_does_not_replace_a_loaded_one_in_a_new_process(tmp_path):
    module = nn.Identity()
    module.register_forward_hook(kinds.double_output)
    (hook_id,) = module._forward_hooks
    recordable.save(module, tmp_path)
    code = """
        import sys, recordable
        module = recordable.load(sys.argv[1])
        for _ in range(int(sys.argv[2]) + 1):
            module.register_forward_hook(lambda *_: None).remove()
        print(module(21))
    """
    assert processes.run_code(code, tmp_path, hook_id).strip() == "42"


def test_a_stored_handle_removes_the_loaded_hook():
    module = nn.Identity()
    module.handle = module.register_forward_hook(kinds.double_output, always_call=True)
    loaded = copy_of(module)
    gc.collect()
    loaded = copy_of(loaded)
    assert loaded(1) == 2
    loaded.handle.remove()
    assert loaded(1) == 1 and not loaded._forward_hooks_always_called


def test_a_stored_handle_removes_the_last_hook_of_a_layer_listed_later():
    module = nn.Identity()
    loaded = copy_of([module.register_forward_hook(kinds.double_output), module])
    loaded[0].remove()
    assert loaded[1](1) == 1


def test_a_hook_on_a_tensor_is_not_dropped_in_silence():
    tensor = torch.ones(1, requires_grad=True)
    tensor.register_hook(kinds.double)
    with pytest.warns(UserWarning, match="Hooks on tensors"):
        recordable.dumps(tensor)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.t()


REWRITES = {
    "parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "older weight norm": nn.utils.weight_norm,
    "older spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    "pruning twice": lambda layer: prune.l1_unstructured(prune.l1_unstructured(layer, "bias", 1), "bias", 1),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_reparametrized_layer_computes_the_same_after_load_and_after_restore(rewrite, tmp_path):
    saved, live = (nn.Sequential(REWRITES[rewrite](nn.Linear(4, 4))) for _ in range(2))
    outputs(saved)
    restored(live, saved, tmp_path)
    loaded, expected = recordable.load(tmp_path), outputs(saved)
    assert torch.equal(outputs(loaded), expected) and torch.equal(outputs(live), expected)


def test_a_loaded_parametrization_can_be_saved_again_and_removed():
    saved = REWRITES["parametrization"](nn.Linear(4, 4))
    loaded = parametrize.remove_parametrizations(copy_of(copy_of(saved)), "weight")
    assert type(loaded) is nn.Linear and torch.equal(loaded.weight, saved.weight)


def _compiled_inside(net):
    net.head = torch.compile(net.head, backend="eager")
    return net


def _compiled_in_place(net):
    net.compile(backend="eager")
    return net


WRAPPERS = {
    "compile": lambda net: torch.compile(net, backend="eager"),
    "compile a part": _compiled_inside,
    "compile in place": _compiled_in_place,
    "DataParallel": nn.DataParallel,
    "both": lambda net: torch.compile(nn.DataParallel(net), backend="eager"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_are_looked_through_in_both_directions(wrapper, tmp_path):
    first, second, third = kinds.Net(), kinds.Net(), kinds.Net()
    expected = copy.deepcopy(first)
    assert restored(second, WRAPPERS[wrapper](first), tmp_path).different == []
    assert_same(expected, recordable.load(tmp_path))
    assert restored(WRAPPERS[wrapper](third), second, tmp_path).different == []
    assert all(map(torch.equal, third.state_dict().values(), expected.state_dict().values()))


def test_the_older_fsdp_wrapper_is_refused_with_the_way_out(tmp_path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrapper = FullyShardedDataParallel.__new__(FullyShardedDataParallel)  # Its constructor needs a GPU.
    nn.Module.__init__(wrapper)
    for live, saved in ((nn.Module(), nn.Sequential(wrapper)), (nn.Sequential(wrapper), nn.Module())):
        with pytest.raises(recordable.UnsupportedError, match=r"0 is wrapped.*fully_shard"):
            restored(live, saved, tmp_path)


def test_a_lazy_module_takes_its_shapes_from_the_checkpoint(tmp_path):
    saved, live = (nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()) for _ in range(2))
    outputs(saved)
    weight = live[0].weight
    assert restored(live, saved, tmp_path).different == []
    assert torch.equal(outputs(live), outputs(saved)) and live[0].weight is weight


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)
        self.register_buffer("queue", torch.empty(0))
        self.seen = {}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_state_that_the_target_has_not_created_yet_comes_back_in_its_saved_dtype(tmp_path):
    saved, live = Accumulating(), Accumulating()
    saved.mean, saved.queue, saved.seen = torch.rand(2).double(), torch.arange(3), {"a": torch.rand(1)}
    restored(live, saved, tmp_path)
    assert_same(saved, live)


class Renaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(2, 2))

    def _load_from_state_dict(self, state, prefix, *arguments):
        state[f"{prefix}gain"] = state.pop(f"{prefix}weight")
        super()._load_from_state_dict(state, prefix, *arguments)


def test_a_module_that_migrates_its_state_dict_is_asked(tmp_path):
    saved, live = nn.Sequential(nn.Linear(2, 2, bias=False)), nn.Sequential(Renaming())
    restored(live, saved, tmp_path)
    assert torch.equal(live[0].gain, saved[0].weight)


def with_a_child_named_module():
    return nn.ModuleDict({"module": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})


@pytest.mark.parametrize(
    "build", [lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), with_a_child_named_module]
)
@pytest.mark.parametrize("is_target_wrapped", [False, True])
@pytest.mark.parametrize(
    "wrap", [torch.compile, lambda module: torch.compile(nn.ModuleDict({"inner": torch.compile(module)}))]
)
def test_the_state_dict_of_a_compiled_module_fits_the_module(build, wrap, is_target_wrapped, tmp_path):
    saved, live = build(), build()
    torch.save({"model": (wrapped := wrap(saved)).state_dict()}, tmp_path / "old.pt")
    recordable.convert(tmp_path / "old.pt", tmp_path / "exp")
    bare = nn.ModuleDict({"inner": live}) if hasattr(wrapped, "inner") else live
    assert any("_orig_mod." in name for name in wrapped.state_dict())
    report = recordable.restore(wrap(live) if is_target_wrapped else bare, tmp_path / "exp", at="model")
    assert report == recordable.RestoreReport()
    torch.testing.assert_close(live.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_so_does_that_of_a_data_parallel_one_unless_its_names_would_collide(tmp_path):
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    recordable.save(weights := nn.DataParallel(saved).state_dict(), tmp_path / "exp")
    assert recordable.restore(live, tmp_path / "exp") == recordable.RestoreReport()
    assert torch.equal(live.weight, saved.weight)

    recordable.save({**weights, **(other := nn.Linear(2, 2)).state_dict()}, tmp_path / "both")
    assert recordable.restore(live, tmp_path / "both", strict=False).unexpected == [
        "module/weight",
        "module/bias",
    ]
    assert torch.equal(live.weight, other.weight)


@pytest.mark.parametrize("names_have_prefix", [False, True])
@pytest.mark.parametrize("keys_have_prefix", [False, True])
def test_named_optimizer_state_follows_its_parameter_with_or_without_a_prefix(
    names_have_prefix, keys_have_prefix, tmp_path
):
    saved, live = (nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)) for _ in range(2))
    wrapped = nn.DataParallel(saved)
    optimizer = torch.optim.AdamW((wrapped if names_have_prefix else saved).named_parameters())
    saved(torch.ones(2)).sum().backward()
    optimizer.step()
    weights = (wrapped if keys_have_prefix else saved).state_dict()
    recordable.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path)

    reordered = torch.optim.AdamW(list(live.named_parameters())[::-1])
    recordable.restore({"model": live, "optimizer": reordered}, tmp_path)
    for ours, theirs in zip(live.parameters(), saved.parameters(), strict=True):
        assert torch.equal(reordered.state[ours]["exp_avg"], optimizer.state[theirs]["exp_avg"])


class Stripping(nn.Linear):
    def load_state_dict(self, state, **keywords):
        return super().load_state_dict({name[len("module.") :]: each for name, each in state.items()})


def test_a_module_that_strips_the_prefix_itself_still_gets_it(tmp_path):
    recordable.save(nn.DataParallel(saved := nn.Linear(2, 2)).state_dict(), tmp_path)
    with warnings.catch_warnings(action="ignore"):
        recordable.restore(live := Stripping(2, 2), tmp_path)
    assert torch.equal(live.weight, saved.weight)


def test_a_plain_state_dict_restores_into_a_module(tmp_path):
    saved, live = kinds.Net(), kinds.Net()
    restored(live, saved.state_dict(), tmp_path)
    assert_same_weights(saved, live)


@pytest.mark.parametrize("key", [0, (0, 1)])
def test_a_mapping_that_is_no_state_dict_is_a_mismatch_and_not_damage(key, tmp_path):
    with pytest.raises(recordable.MismatchError, match="stored as collections"):
        restored(nn.PReLU(), collections.OrderedDict({key: torch.ones(1)}), tmp_path)


def _quantized(how):
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), nn.ReLU(), quantization.DeQuantStub())
    if how == "dynamic":
        return quantization.quantize_dynamic(model)
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    quantization.prepare_qat(model, inplace=True)(torch.rand(9, 4))
    return model if how == "aware" else quantization.convert(model.eval())


@pytest.mark.parametrize("how", ["dynamic", "static"])
def test_a_quantized_model_computes_the_same_after_load_and_after_restore(how, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        saved, live = _quantized(how), _quantized(how)
    restored(live, saved, tmp_path)
    loaded, expected = recordable.load(tmp_path), outputs(saved)
    assert torch.equal(outputs(live), expected) and torch.equal(outputs(loaded), expected)


def test_a_model_prepared_for_quantization_has_gaps_in_its_qconfigs_and_nowhere_else(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        saved, live = _quantized("aware"), _quantized("aware")
    with pytest.warns(UserWarning, match="Saved without 0/qconfig"):
        restored(live, saved, tmp_path)
    assert all("qconfig/" in gap for gap in recordable.inspect(tmp_path).gaps)
    loaded = recordable.load(tmp_path, provide={"": live})
    assert torch.equal(outputs(live), expected := outputs(saved)) and torch.equal(outputs(loaded), expected)


@pytest.mark.parametrize("generate", [torch.fx.symbolic_trace, torch.jit.script], ids=["fx", "script"])
def test_a_module_of_generated_code_is_a_gap_whose_weights_are_stored(generate, tmp_path):
    saved, live, provided = (generate(nn.Sequential(nn.Linear(4, 2))) for _ in range(3))
    with pytest.warns(UserWarning, match="Saved without model"):
        restored({"model": live}, {"model": saved}, tmp_path)
    loaded = recordable.load(tmp_path, provide={"model": provided})["model"]
    assert torch.equal(outputs(live), outputs(saved)) and torch.equal(outputs(loaded), outputs(saved))
