import itertools
import random

import pytest
import torch
from torch import nn

import recordable
from tests.codecs.likeness import assert_same, bits, copy_of, restored

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|experimental|deprecated|invariant)")

DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
QUANTIZED = [each for each in DTYPES if str(each).startswith("torch.q")]


def noise(dtype, *shape):
    """Any bit patterns, NaNs of every payload among them."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(2 if dtype is torch.bool else 256, size, dtype=torch.uint8).view(dtype)


def folder_size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each not in QUANTIZED], ids=str)
def test_every_dtype_keeps_its_bits_after_load_and_after_restore(dtype, tmp_path):
    def make():
        return [noise(dtype, 3, 5), noise(dtype, 3, 5).t(), noise(dtype, 2)[1], noise(dtype, 2, 3)[:0]]

    saved, live = make(), make()
    restored(tuple(live), tuple(saved), tmp_path)
    assert_same(saved, live)
    assert_same(tuple(saved), recordable.load(tmp_path))
    assert_same(tuple(saved), recordable.load(tmp_path, mmap=True))


def quantized(dtype, scheme, scale):
    values = torch.rand(3, 8) * 2
    if scheme == "tensor":
        return torch.quantize_per_tensor(values, scale, 1, dtype)
    kind = torch.float32 if scheme == "float channel" else torch.int64
    return torch.quantize_per_channel(values, torch.rand(3) + scale, torch.ones(3, dtype=kind), 0, dtype)


@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [
        *((dtype, "tensor") for dtype in QUANTIZED),
        *((dtype, "channel") for dtype in (torch.qint8, torch.quint8, torch.qint32)),
        *((dtype, "float channel") for dtype in (torch.quint8, torch.quint4x2)),
    ],
    ids=str,
)
def test_quantized_tensors_keep_their_values_and_scales(dtype, scheme, tmp_path):
    saved, live = quantized(dtype, scheme, 0.3), quantized(dtype, scheme, 0.7)
    restored(live, saved, tmp_path)
    for tensor in (recordable.load(tmp_path), live):
        assert (tensor.dtype, tensor.qscheme()) == (saved.dtype, saved.qscheme())
        assert torch.equal(tensor.dequantize(), saved.dequantize())


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_keep_their_layout_and_values(layout, tmp_path):
    def sparse(dense):
        blocks = {"blocksize": (2, 2)} if layout[0] == "b" else {}
        return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)

    saved, live = sparse(torch.rand(4, 4).tril()), sparse(torch.eye(4))
    restored(live, saved, tmp_path)
    for tensor in (recordable.load(tmp_path), live):
        assert tensor.layout == saved.layout and torch.equal(tensor.to_dense(), saved.to_dense())


def test_an_uncoalesced_sparse_parameter_stays_one():
    loaded = copy_of(nn.Parameter(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,))))
    assert type(loaded) is nn.Parameter and not loaded.is_coalesced()
    assert loaded.to_dense().tolist() == [0, 5, 0]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors_keep_their_items(layout, tmp_path):
    saved, live = (
        torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(4, 3)], layout=layout) for _ in range(2)
    )
    restored(live, saved, tmp_path)
    for tensor in (recordable.load(tmp_path), live):
        assert tensor.layout == layout and all(map(torch.equal, tensor.unbind(), saved.unbind()))


def test_a_meta_tensor_keeps_its_shape_and_takes_no_room():
    saved = nn.Parameter(torch.empty(10**6, 10**5, device="meta", dtype=torch.float16).t())
    loaded = copy_of(saved, device="cpu")
    assert type(loaded) is nn.Parameter and loaded.is_meta
    assert (loaded.shape, loaded.stride(), loaded.dtype) == (saved.shape, saved.stride(), saved.dtype)


def test_lazy_tensors_stay_lazy():
    loaded = copy_of([nn.UninitializedParameter(dtype=torch.float64), nn.UninitializedBuffer()])
    assert [type(each) for each in loaded] == [nn.UninitializedParameter, nn.UninitializedBuffer]
    assert loaded[0].dtype == torch.float64 and loaded[0].requires_grad


class Tagged(nn.Parameter):
    pass


def test_subclasses_attributes_and_requires_grad_are_kept():
    marked = nn.Parameter(torch.ones(2), requires_grad=False)
    marked.no_decay = True
    saved = [marked, Tagged(torch.ones(2)), torch.ones(2, requires_grad=True), nn.Buffer(torch.ones(1))]
    assert_same(saved, copy_of(saved))


def test_gradients_and_history_are_not_stored():
    leaf = torch.ones(2, requires_grad=True)
    (result := leaf * 2).sum().backward()
    loaded_leaf, loaded_result = copy_of([leaf, result])
    assert loaded_leaf.grad is None and loaded_result.grad_fn is None and loaded_result.requires_grad


def test_a_view_whose_base_has_been_updated_since_can_be_saved():
    base = nn.Parameter(torch.ones(4))
    with torch.no_grad():
        view = base.view(2, 2)
        base.add_(1)
    assert copy_of(view).tolist() == [[2, 2], [2, 2]]


def test_conjugated_and_negated_views_keep_their_values():
    base = torch.randn(3, dtype=torch.complex64)
    saved = [base, base.conj(), base.conj().imag]
    assert_same(saved, copy_of(saved))


def test_a_tensor_and_two_slices_of_it_are_still_aliases():
    base = torch.arange(12.0)
    loaded, left, right = copy_of([base, base[:8], base[4:].view(2, 4).t()])
    loaded.zero_()
    assert not left.any() and not right.any() and right.stride() == (1, 4)


def random_view(base, choose):
    view = base.view(choose.choice([torch.float32, torch.float32, torch.uint8, torch.int64]))
    for axis in range(3):
        start = choose.randrange(view.shape[axis])
        view = view[(slice(None),) * axis + (slice(start, None, choose.randrange(1, 3)),)]
    view = view.permute(choose.sample(range(3), 3))
    return view[0].expand(2, -1, -1) if choose.random() < 0.2 else view


@pytest.mark.parametrize("mmap", [False, True])
def test_random_views_keep_their_values_strides_and_aliasing(mmap, memory_place, tmp_path):
    where = tmp_path if mmap else memory_place.url
    for seed in range(40):
        choose, base = random.Random(seed), torch.rand(3, 4, 6)
        saved = [random_view(base, choose) for _ in range(choose.randrange(1, 5))]
        recordable.save(saved, where)
        loaded = recordable.load(where, mmap=mmap)
        for index in range(len(saved)):
            assert_same(saved, loaded)
            assert saved[index].is_contiguous() or saved[index].stride() == loaded[index].stride()
            saved[index].fill_(index), loaded[index].fill_(index)


def test_each_storage_is_written_once(tmp_path):
    base = torch.rand(500, 500)
    recordable.save([base, base.t(), base[1:], base.detach(), nn.Parameter(base)], tmp_path)
    assert folder_size(tmp_path) < base.nbytes * 1.01


@pytest.mark.parametrize(
    "cut",
    [
        lambda big: [big[3]],
        lambda big: [big[:, 3]],
        lambda big: [big[:, 3], big[:, 5], big[-1, 9:]],
        lambda big: [big[:, column] for column in range(40)],
        lambda big: [big[:, 3:4].expand(-1, 2)],
    ],
    ids=["row", "column", "columns", "many columns", "expanded column"],
)
def test_a_small_slice_does_not_drag_its_storage_along(cut, tmp_path):
    big = torch.rand(1000, 2000)
    recordable.save(cut(big), tmp_path)
    loaded = recordable.load(tmp_path)
    assert_same(cut(big), loaded)
    assert folder_size(tmp_path) < big.nbytes / 20
    assert all(each.untyped_storage().nbytes() < big.nbytes / 20 for each in loaded)


def test_an_expanded_tensor_is_not_written_out():
    saved = torch.rand(10).expand(10**8, 10)
    data = recordable.dumps(saved)
    loaded = recordable.loads(data)
    assert len(data) < 10_000 and loaded.stride() == (0, 1) and torch.equal(loaded[-1], saved[0])


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1)])
def test_channels_last_is_kept(shape):
    saved = torch.rand(shape).to(memory_format=torch.channels_last)
    assert copy_of(saved).stride() == saved.stride()


def test_a_large_transposed_tensor_is_written_in_pieces_without_being_scrambled():
    saved = torch.rand(1001, 3001).t()[:, 1:]
    assert torch.equal(copy_of(saved), saved)


def test_loaded_tensors_are_aligned_resizable_and_independent_of_the_file_and_each_other(tmp_path):
    saved = [
        noise(dtype, size) for dtype, size in itertools.product([torch.uint8, torch.float64], [1, 3, 99])
    ]
    recordable.save(saved, tmp_path)
    loaded = recordable.load(tmp_path)
    for file in tmp_path.rglob("*.safetensors"):
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert_same(saved, loaded)
    for tensor in loaded:
        assert tensor.data_ptr() % 64 == 0 and tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.zero_().resize_(1000).numel() == 1000


def test_mapped_tensors_can_be_written_without_changing_the_checkpoint_and_outlive_it(tmp_path):
    saved = torch.rand(5000)
    recordable.save({"weight": saved}, tmp_path)
    changed, kept = (recordable.load(tmp_path, mmap=True)["weight"] for _ in range(2))
    changed.zero_()
    recordable.verify(tmp_path)
    recordable.save({"weight": torch.zeros(1)}, tmp_path)
    assert bits(kept) == bits(saved) and not kept.untyped_storage().resizable()


def test_mmap_on_a_store_that_cannot_map_reads_as_usual(memory_place):
    recordable.save(torch.ones(3), memory_place.url)
    assert recordable.load(memory_place.url, mmap=True).tolist() == [1, 1, 1]


def test_torchs_global_modes_do_not_change_what_is_saved_or_loaded(tmp_path):
    base = torch.rand(3, 4)
    saved = [torch.rand(2, 3).t(), base, base[1], nn.Parameter(torch.rand(2))]
    for mode in (torch.device("meta"), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            loaded = copy_of(saved)
        assert_same(saved, loaded)


def test_restoring_tells_autograd_that_saved_values_are_gone(tmp_path):
    live = torch.ones(3, requires_grad=True)
    loss = live.square().sum()
    restored(live, torch.zeros(3), tmp_path)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_torch_generator_continues_after_load_and_after_restore(tmp_path):
    saved, live = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    restored(live, saved, tmp_path)
    draws = [torch.rand(3, generator=each).tolist() for each in (saved, live, recordable.load(tmp_path))]
    assert draws[0] == draws[1] == draws[2]


def test_a_tensor_whose_elements_are_out_of_reach_is_refused_even_inside_a_module():
    module = nn.Module()
    module.register_buffer("packed", torch.ones(2, 2).to_mkldnn())
    with pytest.raises(recordable.UnsupportedError, match="packed"):
        recordable.dumps(module)


def test_a_tensor_whose_storage_has_shrunk_is_refused_rather_than_read_out_of_bounds():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(8)
    with pytest.raises(recordable.UnsupportedError, match="storage"):
        recordable.dumps(tensor)
