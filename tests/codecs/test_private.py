"""One test for each assumption that `recordable.codecs.torch.private` makes about torch's insides."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize
from torch.utils.hooks import RemovableHandle

from recordable.codecs.torch import private
from tests.codecs import kinds


def test_a_module_keeps_its_content_in_three_dicts():
    module = nn.Linear(1, 1, bias=False)
    module.child = nn.ReLU()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    tables = [private.parameters(module), private.buffers(module), private.children(module)]
    assert [list(each) for each in tables] == [["weight", "bias"], ["kept", "cache"], ["child"]]
    assert [vars(module)[name] for name in private.MODULE_CHILDREN] == tables
    assert list(private.non_persistent_buffers(module)) == ["cache"]


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, functools.partial(torch.compile, backend="eager"), checkpoint_wrapper]
)
def test_a_wrapper_holds_the_module_under_a_known_name(wrap):
    module = nn.Linear(1, 1)
    wrapper = wrap(module)
    assert private.children(wrapper)[private.wrapped_child(wrapper)] is module
    assert private.wrapped_child(module) is None


def test_activation_checkpointing_keeps_its_childs_name_out_of_the_state_dict():
    wrapper = checkpoint_wrapper(nn.PReLU())
    assert list(private.children(wrapper)) == [private.UNNAMED_CHILD] and list(wrapper.state_dict()) == [
        "weight"
    ]


def test_extra_state_is_told_by_its_name():
    class Extra(nn.PReLU):
        def get_extra_state(self):
            return 1

    assert [private.is_extra_state(name) for name in nn.Sequential(Extra()).state_dict()] == [False, True]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_a_tensor_are_seen(register):
    tensor = torch.ones(1, requires_grad=True)
    assert not private.has_gradient_hooks(tensor)
    getattr(tensor, register)(print)
    assert private.has_gradient_hooks(tensor)


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_on_loading_is_seen_but_the_stock_ones_are_not_counted(when):
    for module in (nn.BatchNorm1d(1), nn.LazyLinear(1), parametrizations.weight_norm(nn.Linear(1, 1))):
        assert not private.loads_in_its_own_way(module)
        getattr(module, f"register_load_state_dict_{when}_hook")(print)
        assert private.loads_in_its_own_way(module)


def test_disposable_hooks_are_dropped_with_their_flags():
    module = parametrizations.weight_norm(nn.Linear(1, 1))
    kept = module.register_forward_hook(kinds.double_output, with_kwargs=True)
    module.register_forward_hook(torch.distributed.barrier, with_kwargs=True, always_call=True)
    module.register_forward_pre_hook(torch.distributed.barrier, with_kwargs=True)
    tables = {
        name: each for name, each in private.without_disposables(vars(module)).items() if "hooks" in name
    }
    assert [key for table in tables.values() for key in table] == [kept.id, kept.id]


def test_the_class_that_fsdp_generates_leads_back_to_the_real_one(tmp_path):
    from torch.distributed import fsdp

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        module = fsdp.fully_shard(nn.Linear(2, 2), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    assert type(module) is not nn.Linear and private.class_before_sharding(type(module)) is nn.Linear
    state = private.without_disposables(vars(module))
    assert state.keys() == vars(nn.Linear(2, 2)).keys()
    assert not any(table for name, table in state.items() if private.is_hook_table(name))


@pytest.mark.parametrize("make", [nn.Module, lambda: torch.optim.SGD([torch.ones(1)])])
def test_every_kind_of_hook_lands_in_a_hook_table(make):
    for method in (name for name in dir(make()) if name.startswith("register_") and name.endswith("_hook")):
        handle = getattr(owner := make(), method)(lambda: None)
        assert any(handle.id in table for name, table in vars(owner).items() if private.is_hook_table(name))


def test_reserved_hook_ids_are_not_handed_out():
    taken = RemovableHandle.next_id + 5
    private.reserve_hook_ids({"_forward_hooks": {taken: print}})
    assert nn.Module().register_forward_hook(print).id > taken


def test_a_handle_whose_tables_are_gone_can_be_given_its_state():
    handle = nn.Module().register_forward_hook(print)
    state = private.without_dead_tables(handle.__getstate__())
    handle.__setstate__(state)
    assert state == (None, handle.id, ())


def test_a_parametrization_is_a_generated_class_with_a_property():
    module = parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Tanh())
    expected, module.__class__ = module.weight, nn.Linear
    private.parametrize_again(module, ["weight"])
    assert torch.equal(module.weight, expected)


def test_a_state_dict_carries_versions_that_loading_reads():
    module = nn.BatchNorm1d(1)
    state = module.state_dict()
    assert private.state_dict_versions(state)[""]["version"] >= 2
    del state["num_batches_tracked"]
    private.set_state_dict_versions(state, {"": {"version": 1}})
    assert not module.load_state_dict(state).missing_keys


def test_only_the_listed_attributes_are_patched_onto_an_optimizer():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    before = set(vars(optimizer))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert set() < set(vars(optimizer)) - before <= set(private.OPTIMIZER_TRANSIENTS)


@pytest.mark.filterwarnings("error")
def test_a_marked_optimizer_draws_no_warning_from_its_scheduler():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.is_patched_step(optimizer.step)
    del optimizer.step  # As after loading.
    private.mark_as_scheduled(optimizer)
    scheduler.step()
    assert scheduler.last_epoch == 1


def test_a_subclass_is_made_over_the_same_memory():
    class Marked(torch.Tensor):
        pass

    tensor = torch.ones(1)
    made = private.as_subclass(Marked, tensor, True)
    assert (
        type(made) is Marked and made.is_leaf and made.requires_grad and made.data_ptr() == tensor.data_ptr()
    )
    assert not private.has_own_dispatch(Marked)
    assert private.has_own_dispatch(type(torch.nested.nested_tensor([tensor], layout=torch.jagged)))


def test_the_parts_of_an_uncoalesced_tensor_can_be_read():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [each.tolist() for each in private.sparse_coo_parts(tensor)] == [[[1, 1]], [2, 3]]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_empty_quantized_tensors_take_their_scales():
    assert private.empty_quantized([2], torch.qint8, 0.5, 1, None).q_scale() == 0.5
    scales = torch.tensor([0.5, 2], dtype=torch.float64)
    tensor = private.empty_quantized([2, 1], torch.qint8, scales, torch.tensor([0, 1]), 0)
    assert torch.equal(tensor.q_per_channel_scales(), scales)


def test_the_tensor_functions_are_maths_without_loaders():
    names = set(private.tensor_function_names())
    assert {"relu", "matmul"} <= names and not {"load", "save", "compile"} & names


def test_a_zero_tensor_is_told_from_a_tensor_of_zeros():
    leaf = torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    assert private.is_zero_tensor(gradient) and not private.is_zero_tensor(torch.zeros(2))


def test_a_subclass_is_a_parameter_or_a_buffer_by_a_flag():
    class Marked(torch.Tensor):
        pass

    marked, parameter, buffer = (torch.ones(1).as_subclass(Marked) for _ in range(3))
    private.mark_as_parameter(marked)
    assert isinstance(marked, nn.Parameter) and vars(marked) == vars(nn.Parameter(parameter))
    assert all(
        map(private.TENSOR_FLAGS.fullmatch, {*vars(marked), *vars(nn.Buffer(buffer))} - {"persistent"})
    )


def test_the_description_that_torchao_patches_onto_a_layer_is_dropped():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(layer := nn.Linear(32, 32), quantization.Int8WeightOnlyConfig())
    assert vars(layer).keys() - private.without_disposables(vars(layer)).keys() == {"extra_repr"}


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_tensor_inside_a_transform_has_no_storage(transform):
    found = []
    transform(lambda tensor: found.append(private.has_storage(tensor)) or tensor.sum())(torch.ones(2))
    assert found == [False] and private.has_storage(torch.ones(2))


def test_swapped_tensors_keep_their_class_and_their_attributes():
    empty, filled = nn.Parameter(torch.empty(2, device="meta")), nn.Parameter(torch.ones(2))
    empty.note = "kept"
    private.swap_contents(empty, filled)
    assert (type(empty), empty.note, empty.tolist(), filled.is_meta) == (nn.Parameter, "kept", [1, 1], True)


def test_a_scheduler_stores_the_rates_that_it_last_set():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 0.25)
    assert scheduler.state_dict()[private.LAST_RATES] == [0.25]


def test_layers_that_take_the_names_of_an_earlier_form_are_seen():
    modules = nn.Linear(1, 1), nn.BatchNorm1d(1), parametrizations.weight_norm(nn.Linear(1, 1))
    assert [private.may_accept_other_names(each) for each in modules] == [False, True, True]


def test_a_module_that_is_not_built_yet_has_no_parameters():
    assert private.parameters_if_built(nn.Module.__new__(nn.Linear)) == {}
    assert list(private.parameters_if_built(nn.PReLU())) == ["weight"]
