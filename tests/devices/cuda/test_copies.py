"""Tensors go to the host and back bit for bit, in batches, and in bounded memory."""

import gc
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import recordable
from recordable.checkpoint.handle import Checkpoint
from recordable.codecs.torch import downloads, memory, uploads
from tests.codecs import kinds
from tests.codecs.likeness import assert_same, bits, copy_of
from tests.devices.gpu import noise, only_on_hardware, only_on_the_stand_in, same, step, two_devices
from tests.devices.stand_in import Counter

DTYPES = [
    torch.bool,
    torch.int8,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.uint16,
    torch.int64,
    torch.complex128,
]


def assortment(device="cuda"):
    """Odd sizes, so that the tensors straddle the ends of blocks and batches."""
    base, image = noise(301, 7, device=device), noise(2, 3, 5, 5, device=device)
    patterns = (torch.randint(2, (37 * dtype.itemsize,), dtype=torch.uint8).view(dtype) for dtype in DTYPES)
    return {
        **{str(each.dtype): each.to(device) for each in patterns},
        "large": noise(1031, 1033, device=device),
        "transposed": noise(1033, 1031, device=device).T,
        "one long row": noise(1, 2, 70_001, device=device, dtype=torch.half),
        "column": noise(50, 9000, device=device)[:, 3],
        "one of a column": noise(1, 9, device=device)[:, 3],
        "channels last": image.contiguous(memory_format=torch.channels_last),
        "expanded": noise(3, device=device).expand(4, 3),
        "scalar": noise(device=device),
        "empty": noise(0, 3, device=device),
        "base": base,
        "view": base.T[1:],
        "on the cpu": noise(5, device="cpu"),
    }


def assert_equal(expected, found):
    assert {name: bits(each) for name, each in found.items()} == {
        name: bits(each) for name, each in expected.items()
    }


@pytest.fixture(params=["streams", "small batches", "plain copies"])
def mechanism(request, monkeypatch):
    if request.param == "small batches":
        monkeypatch.setattr(uploads, "BATCH_BYTES", 100_000)
        monkeypatch.setattr(downloads, "CHUNK", 100_003)
    if request.param == "plain copies":  # As on MPS.
        monkeypatch.setattr(memory, "_WITH_STREAMS", ())


@pytest.mark.usefixtures("mechanism")
@pytest.mark.parametrize("background", [False, True])
def test_every_layout_and_dtype_comes_back(background, tmp_path):
    saved, live = assortment(), assortment()
    addresses = [each.data_ptr() for each in live.values()]
    with recordable.Run(tmp_path, background=background) as run:
        run.save(1, saved)
        run.save(2, saved)  # This one compares its files with the first's.
        run.resume(live)
    assert [each.data_ptr() for each in live.values()] == addresses
    on_the_cpu, mapped = run.load(device="cpu"), run.load(mmap=True)
    for state in (live, loaded := run.load(), on_the_cpu, mapped):
        assert_equal(saved, state)
    assert [each.device for each in loaded.values()] == [each.device for each in saved.values()]
    assert [each.stride() for each in loaded.values()] == [each.stride() for each in on_the_cpu.values()]
    assert loaded["view"].data_ptr() == loaded["base"].T[1:].data_ptr()
    assert not any(each.is_inference() for each in loaded.values())


@pytest.mark.usefixtures("mechanism")
def test_a_restore_casts_and_keeps_the_live_strides(tmp_path):
    recordable.save(saved := {"cast": noise(300, 301), "strided": noise(300, 301)}, tmp_path)
    live = {"cast": noise(300, 301, dtype=torch.bfloat16), "strided": noise(301, 600)[:, ::2].T}
    with pytest.warns(UserWarning, match="cast"):
        recordable.restore(live, tmp_path)
    assert same(live["cast"], saved["cast"].bfloat16()) and same(live["strided"], saved["strided"])
    assert live["strided"].stride() == (2, 600)


@pytest.mark.parametrize("call", ["load", "restore"])
def test_a_module_and_its_optimizer_come_back_with_their_aliasing(call, tmp_path):
    def job(steps):
        model, base = kinds.Net().cuda(), noise(4, 4)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for _ in range(steps):
            step(optimizer)
        return {"model": model, "optimizer": optimizer, "views": [base, base.t()[1:]]}

    recordable.save(saved := job(2), tmp_path)
    if call == "load":
        state = recordable.load(tmp_path)
    else:
        recordable.restore(state := job(0), tmp_path)
    for name in ("model", "optimizer"):
        assert_same(saved[name].state_dict(), state[name].state_dict())
    assert_same(saved["views"], state["views"])
    state["views"][0].zero_()
    assert not state["views"][1].any()


@only_on_hardware
def test_sparse_and_nested_tensors_come_back():
    dense = noise(4, 4).relu()
    saved = [dense.to_sparse(), dense.to_sparse_csr(), torch.nested.nested_tensor([dense, dense[:2]])]
    *sparse, nested = copy_of(saved)
    assert all(torch.equal(each.to_dense(), dense) for each in sparse)
    assert torch.equal(nested[1], dense[:2])


def test_the_stored_tensors_are_those_of_a_save_from_the_cpu(tmp_path):
    def files(device):
        torch.manual_seed(0)
        recordable.save(assortment(device), tmp_path / device)
        return [file.read_bytes() for file in sorted((tmp_path / device).rglob("*.safetensors"))]

    assert files("cuda") == files("cpu") != []


@two_devices
def test_tensors_of_several_devices_share_a_file():
    saved = {str(number): noise(9, device=f"cuda:{number % 2}") for number in range(6)}
    assert_equal(saved, loaded := copy_of(saved))
    assert [each.device.index for each in loaded.values()] == [0, 1] * 3


def test_autograd_learns_that_a_restore_has_changed_a_weight(tmp_path):
    recordable.save(model := nn.Linear(2, 2).cuda(), tmp_path)
    version = model.weight._version
    recordable.restore(model, tmp_path)
    assert model.weight._version > version and model.weight.requires_grad


@pytest.mark.parametrize("background", [False, True])
def test_calls_under_inference_mode_do_not_break_later_ones(background, tmp_path):
    state = {"weight": noise(9)}

    def calls(run):
        with torch.inference_mode():
            state["made inside"] = noise(3, 3).T
            assert_equal(state, copy_of(state))
            run.save(1, state)
            run.resume(state)
        assert_equal(state, copy_of(state))
        run.save(2, state)
        run.resume(state)
        assert_equal(state, run.load())

    # A new thread has kept nothing from the tests before.
    with recordable.Run(tmp_path, background=background) as run, ThreadPoolExecutor() as pool:
        pool.submit(calls, run).result()


def test_damaged_bytes_never_reach_the_device(tmp_path):
    recordable.save({"weight": noise(99)}, tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(recordable.CorruptError):
        recordable.restore(live := {"weight": torch.zeros(99, device="cuda")}, tmp_path)
    assert not live["weight"].any()


def test_saving_and_restoring_contiguous_tensors_takes_no_device_memory(tmp_path):
    state = {"large": noise(3 << 20), **{str(number): noise(9) for number in range(50)}}
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    recordable.save(state, tmp_path)
    recordable.restore(state, tmp_path)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_the_host_buffers_of_a_read_do_not_grow_with_the_tensor(tmp_path, monkeypatch):
    sizes, pinned = [], uploads._pinned
    monkeypatch.setattr(uploads, "BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(uploads, "_pinned", lambda size: sizes.append(size) or pinned(size))
    assert same(copy_of(saved := noise(2, 1 << 20)), saved)
    assert sizes == [1 << 20] * 2


@only_on_the_stand_in
@pytest.mark.parametrize("call", ["save", "asynchronous save", "load", "restore"])
def test_many_small_tensors_wait_for_the_device_once_or_twice(call, tmp_path):
    state = {str(number): noise(9) for number in range(500)}
    recordable.save(state, folder := tmp_path / "exp")
    with recordable.Run(tmp_path / "run", background=True) as run:
        Counter.WAITS.set(0)
        {
            "save": lambda: recordable.save(state, folder),
            "asynchronous save": lambda: run.save(1, state),
            "load": lambda: recordable.load(folder),
            "restore": lambda: recordable.restore(state, folder),
        }[call]()
        assert Counter.PENDING.get() == 0
    assert Counter.WAITS.get() == (1 if "save" in call else 2)


@only_on_the_stand_in
def test_a_batch_is_read_while_the_one_before_is_copied(tmp_path, monkeypatch):
    recordable.save(state := {str(number): noise(256) for number in range(4)}, tmp_path)
    pending, read = [], Checkpoint.read

    def noting(checkpoint, requests):
        if requests := list(requests):
            pending.append(Counter.PENDING.get())
        read(checkpoint, requests)

    monkeypatch.setattr(uploads, "BATCH_BYTES", 1024)
    monkeypatch.setattr(Checkpoint, "read", noting)
    assert_equal(state, recordable.load(tmp_path))
    assert pending == [0, 1, 1, 1]


@only_on_the_stand_in
def test_a_device_like_mps_gets_aligned_copies_from_one_thread_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_WITH_STREAMS", ())
    state = {str(number): nn.Linear(7, 3).half().cuda() for number in range(6)}
    Counter.PAUSE_MICROSECONDS.set(5000)
    recordable.save(state, tmp_path)
    assert (Counter.UNALIGNED.get(), Counter.MOST_COPYING.get()) == (0, 1)


@only_on_the_stand_in
def test_doubles_stay_on_the_cpu_with_a_warning_if_a_device_like_mps_has_none():
    saved = {"weight": torch.ones(2), "mean": torch.ones(2, dtype=torch.float64) / 3}
    with pytest.warns(UserWarning, match="float64 are on the CPU"):
        loaded = copy_of(saved, device="cuda:7")
    assert_equal(saved, loaded)
    assert [str(each.device) for each in loaded.values()] == ["cuda:7", "cpu"]


@only_on_the_stand_in
def test_the_writing_threads_wait_for_the_callers_side_stream(tmp_path, monkeypatch):
    weight, default_stream = torch.zeros(9, device="cuda"), torch.cuda.current_stream
    side_stream = types.SimpleNamespace(synchronize=lambda: weight.fill_(1))

    def current_stream(device):
        return (
            side_stream if threading.current_thread() is threading.main_thread() else default_stream(device)
        )

    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    recordable.save(weight, tmp_path)
    assert recordable.load(tmp_path, device="cpu").all()


def keep_busy():
    """Queue a good part of a second of work on the current stream."""
    matrix = torch.ones(8192, 8192, device="cuda")
    for _ in range(15):
        matrix @ matrix


@only_on_hardware
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("on_the_side", [False, True])
def test_a_save_holds_the_work_that_was_queued_before_it_and_no_later(on_the_side, background, tmp_path):
    state = {"large": torch.zeros(9 << 20, device="cuda"), "strided": torch.zeros(99, 99, device="cuda").T}
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if on_the_side else torch.cuda.current_stream()
    with recordable.Run(tmp_path, background=background) as run, torch.cuda.stream(stream):
        for number in (1, 2, 3):
            keep_busy()
            for each in state.values():
                each.fill_(number)
            run.save(number, state)
            for each in state.values():
                each.fill_(-1)
    for number in (1, 2, 3):
        assert all((each == number).all() for each in run.load(number, device="cpu").values())


@only_on_hardware
def test_a_restore_on_a_side_stream_follows_its_work_and_is_then_seen_by_all(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "BATCH_BYTES", 1 << 20)
    recordable.save(saved := {"weight": noise(4 << 20)}, tmp_path)
    live = {"weight": noise(4 << 20)}
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        live["weight"].zero_()
        recordable.restore(live, tmp_path)
    assert torch.equal(live["weight"], saved["weight"])
    torch.cuda.synchronize()
    assert torch.equal(live["weight"], saved["weight"])
