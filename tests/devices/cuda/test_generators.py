"""The RNG state of devices."""

import pytest
import torch
from torch import nn

import recordable
from recordable import RngState
from tests.devices.gpu import allocating_only_on, draw, only_on_hardware, two_devices
from tests.processes import run_code

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def start(current, device="cuda"):
    torch.cuda.set_device(current)
    torch.cuda.manual_seed_all(0)
    return {"model": nn.Linear(2, 2).to(device)}


@pytest.mark.parametrize(
    ("old", "new"), [(0, 0), *(pytest.param(*each, marks=two_devices) for each in ((1, 0), (0, 1), (1, 1)))]
)
@pytest.mark.parametrize("told_by", ["set_device", "the model", "both"])
def test_a_job_goes_on_with_its_draws_on_whichever_device_it_comes_back(told_by, old, new, tmp_path):
    def job(index):
        return start(
            0 if told_by == "the model" else index, "cpu" if told_by == "set_device" else f"cuda:{index}"
        )

    state = job(old)
    draw(old)
    recordable.Run(tmp_path).save(1, state)
    expected = draw(old)
    recordable.Run(tmp_path).resume(job(new))
    assert draw(new) == expected


@two_devices
def test_no_two_devices_end_up_with_one_stream():
    start(1)
    draw(1)
    state, expected = RngState().state_dict(), [draw(1), draw(0)]
    start(0)
    RngState().load_state_dict(state)
    assert [draw(0), draw(1)] == expected


@two_devices
def test_a_job_that_now_sees_only_one_device_keeps_its_draws(monkeypatch):
    start(1)
    draw()
    state, expected = RngState().state_dict(), draw()
    start(0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(UserWarning, match="this process has 1"):
        RngState().load_state_dict(state)
    assert draw() == expected


@two_devices
def test_a_job_that_saw_only_one_device_keeps_its_draws_among_more():
    start(0)
    draw()
    state, expected = RngState().state_dict(), draw()
    start(1)
    RngState().load_state_dict(state | {"cuda": state["cuda"][:1]})
    assert draw() == expected


def test_the_state_of_release_1_0_goes_back_to_the_same_indices():
    start(last := torch.cuda.device_count() - 1)
    draw()
    state, expected = RngState().state_dict(), draw()
    del state["cuda_device"]
    start(0)
    RngState().load_state_dict(state)
    assert draw(last) == expected


class Drawing:
    def save(self, folder):
        draw()

    @classmethod
    def load(cls, folder):
        draw()
        return cls()


def test_an_objects_own_save_and_load_do_not_move_the_generator(tmp_path):
    start(0)
    expected = draw()
    start(0)
    recordable.save(Drawing(), tmp_path)
    recordable.load(tmp_path)
    assert draw() == expected


@only_on_hardware
def test_a_generator_of_the_programs_own_comes_back_and_needs_no_memory(tmp_path):
    def numbers(generator):
        return torch.rand(3, generator=generator, device="cuda").tolist()

    numbers(saved := torch.Generator("cuda").manual_seed(5))
    recordable.save({"filled": saved, "new": saved.clone_state()}, tmp_path)
    live = {"filled": (own := torch.Generator("cuda")), "new": None}
    with allocating_only_on():
        recordable.restore(live, tmp_path)
    loaded = recordable.load(tmp_path, device="cuda")
    assert live["filled"] is own
    assert [numbers(each) for each in (*live.values(), *loaded.values())] == [numbers(saved)] * 4


@only_on_hardware
def test_a_state_loaded_before_cuda_starts_outlasts_an_earlier_seed(tmp_path):
    draw()
    recordable.save(RngState(), tmp_path)
    code = """
        import sys, torch, recordable

        torch.manual_seed(1)
        assert recordable.RngState().state_dict()["cuda"] == [] and not torch.cuda.is_initialized()
        recordable.restore(recordable.RngState(), sys.argv[1])
        print(torch.rand(1, device="cuda").item())
    """
    assert float(run_code(code, tmp_path)) == draw()


@only_on_hardware
def test_a_restore_onto_the_cpu_does_not_start_cuda(tmp_path):
    recordable.save({"model": nn.Linear(2, 2).cuda(), "means": [torch.ones(2).cuda()]}, tmp_path)
    code = """
        import sys, torch, recordable

        recordable.restore({"model": torch.nn.Linear(2, 2), "means": []}, sys.argv[1])
        print(torch.cuda.is_initialized())
    """
    assert run_code(code, tmp_path).strip() == "False"


@two_devices
@pytest.mark.parametrize("new", [0, 1])
def test_the_tensors_count_for_more_than_a_device_that_is_chosen_after_the_resume(new, tmp_path):
    state = start(1) | {"device": torch.device("cuda")}
    draw(1)
    recordable.Run(tmp_path).save(1, state)
    expected = draw(1)
    recordable.Run(tmp_path).resume(start(0, f"cuda:{new}") | {"device": torch.device("cuda")})
    assert draw(new) == expected


@two_devices
def test_no_generator_moves_in_a_job_whose_two_devices_are_as_they_were(tmp_path):
    def job(current):
        return start(current, "cuda:0") | {"second": nn.Linear(2, 2).to("cuda:1")}

    state = job(1)
    draw(1)
    recordable.Run(tmp_path).save(1, state)
    expected = draw(0), draw(1)
    recordable.Run(tmp_path).resume(job(0))
    assert (draw(0), draw(1)) == expected
