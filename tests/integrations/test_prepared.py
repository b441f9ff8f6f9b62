"""The objects that accelerate's `prepare` and Fabric's `setup` return."""

import functools
import importlib
import itertools
import os
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import recordable
from tests.distributed.launch import on_ranks

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytest.importorskip("torchdata")

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

RELEASED = Path(__file__).with_name("released")
DATA = torch.arange(48.0).reshape(12, 4) / 48


def accelerator(precision="no", **loading):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    configuration = accelerate.DataLoaderConfiguration(**loading)
    return accelerate.Accelerator(cpu=True, mixed_precision=precision, dataloader_config=configuration)


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def fabric(package="lightning.fabric", **keywords):
    return importlib.import_module(package).Fabric(accelerator="cpu", **keywords)


def plain(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    }


def prepared(seed=0, precision="no"):
    state = plain(seed)
    return dict(zip(state, accelerator(precision).prepare(*state.values()), strict=True))


def set_up(seed=0, package="lightning.fabric"):
    state = plain(seed)
    model, optimizer = fabric(package).setup(state["model"], state["optimizer"])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


KINDS = {
    "plain": plain,
    "accelerate": prepared,
    "Fabric": set_up,
    "lightning_fabric": lambda seed: set_up(seed, "lightning_fabric"),
}


def step(state, batch=DATA):
    state["optimizer"].zero_grad()
    state["model"](batch).float().square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()


def train(state, steps=3):
    for _ in range(steps):
        step(state)
    return [each.tolist() for each in state["model"].state_dict().values()]


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("source", KINDS)
def test_wrapped_and_plain_objects_resume_each_other(tmp_path, source, target):
    train(saved := KINDS[source](0))
    recordable.Run(tmp_path).save(1, saved)
    expected = train(saved)
    before = dict(live := KINDS[target](1))
    (run := recordable.Run(tmp_path)).resume(live)
    assert run.report == recordable.RestoreReport()
    assert all(live[name] is each for name, each in before.items())
    assert train(live) == expected


@pytest.mark.parametrize("build", [lambda: prepared(precision="bf16"), set_up], ids=["bf16", "Fabric"])
def test_wrapped_objects_load_as_plain_ones_with_default_trust(tmp_path, build):
    weights = train(saved := build())
    recordable.save(saved, tmp_path)
    loaded = recordable.load(tmp_path)
    assert list(map(type, loaded.values())) == list(map(type, plain().values()))
    assert vars(loaded["model"]).keys() == vars(plain()["model"]).keys()
    assert train(loaded, 0) == weights != train(loaded)


def test_a_restore_with_attributes_keeps_the_autocast_of_the_live_model(tmp_path):
    recordable.save(plain(), tmp_path)
    live = prepared(1, "bf16")
    forward = live["model"].forward
    assert recordable.restore(live, tmp_path, attributes=True).different == []
    assert live["model"].forward is forward


def test_a_module_of_fabrics_inside_another_is_looked_through(tmp_path):
    train(saved := set_up())
    recordable.save(nn.ModuleDict({"part": saved["model"]}), tmp_path)
    for live in (plain(1), set_up(1)):
        assert recordable.restore(nn.ModuleDict({"part": live["model"]}), tmp_path).different == []
        assert train(live, 0) == train(saved, 0)


@pytest.mark.parametrize(
    ("name", "build"),
    [("accelerate", lambda seed: prepared(seed, "bf16")), ("fabric", set_up)],
    ids=["bf16", "Fabric"],
)
def test_what_the_first_release_stored_with_its_wrappers_still_restores(name, build):
    """After three steps."""
    live, stored = build(1), RELEASED / name
    with warnings.catch_warnings(action="ignore"):  # Another torch has other flags.
        report = recordable.restore(live, stored)
    assert [path for path in report.different if path.startswith("model")] == []
    assert live["model"].state_dict()["1.num_batches_tracked"] == 3
    assert [each["step"] for each in live["optimizer"].state.values()] == [3] * 6
    assert live["scheduler"].state_dict()["last_epoch"] == 3
    assert live["optimizer"].param_groups[0]["lr"] == 0.05


# Loaders.


def job(folder, make_loader, stop, seed):
    """Train until step `stop`, save there, and return the weights."""
    state = plain(seed)
    state["loader"] = make_loader()
    run = recordable.Run(folder, distributed=torch.distributed.is_initialized())
    done = run.resume(state)
    while done < stop:
        for batch in state["loader"]:
            step(state, batch)
            if (done := done + 1) == stop:
                run.save(done, state)
                break
    return train(state, 0)


def assert_resumes(folder, make_loader, stops):
    expected = job(folder / "unbroken", make_loader, 12, seed=0)
    for number, stop in enumerate(stops):
        job(folder / "run", make_loader, stop, seed=number)
    assert job(folder / "run", make_loader, 12, seed=99) == expected


def prepared_loader(shuffle=True, generator=False, **loading):
    def make():
        own = torch.Generator().manual_seed(3) if generator else None
        return accelerator(**loading).prepare(DataLoader(DATA, 3, shuffle, generator=own))

    return make


EXACT = {"use_stateful_dataloader": True, "use_seedable_sampler": True}


@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"generator": True},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
        {"dispatch_batches": True},
    ],
    ids=str,
)
def test_any_prepared_loader_resumes_at_the_end_of_an_epoch(tmp_path, loading):
    assert_resumes(tmp_path, prepared_loader(**loading), [4, 8])


@pytest.mark.parametrize(
    "loading",
    [
        EXACT,
        EXACT | {"generator": True},
        EXACT | {"dispatch_batches": True},
        {"use_stateful_dataloader": True, "shuffle": False},
    ],
    ids=str,
)
def test_a_stateful_prepared_loader_resumes_within_an_epoch(tmp_path, loading):
    assert_resumes(tmp_path, prepared_loader(**loading), [1, 3, 4, 6, 7, 9])


@pytest.mark.parametrize(
    "loading", [{}, {"use_seedable_sampler": True}, {"use_stateful_dataloader": True}], ids=str
)
def test_a_place_that_a_prepared_loader_cannot_go_back_to_is_warned_of_twice(tmp_path, loading):
    with pytest.warns(UserWarning, match="loader is in the middle of an epoch.*use_stateful_dataloader"):
        job(tmp_path, prepared_loader(**loading), 2, seed=0)
    with pytest.warns(UserWarning, match="not as they were saved: loader/position in the epoch"):
        job(tmp_path, prepared_loader(**loading), 2, seed=0)


def with_a_worker(*, is_reset=False, **keywords):
    loader = accelerator(**EXACT).prepare(DataLoader(DATA, 3, True, num_workers=1, **keywords))
    if is_reset:
        loader.load_state_dict({})
    return loader


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(0)], ids=["global", "own"])
def test_the_first_pass_of_workers_that_prepare_started_is_warned_of(tmp_path, generator):
    with pytest.warns(UserWarning, match="loader is in the middle of an epoch.*with workers"):
        job(tmp_path, lambda: with_a_worker(generator=generator), 2, seed=0)


def test_a_loader_with_workers_resumes_after_its_first_pass_or_a_reset(tmp_path):
    assert_resumes(tmp_path / "later", with_a_worker, [5, 10])
    assert_resumes(tmp_path / "reset", lambda: with_a_worker(is_reset=True), [1, 3, 6])


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(DATA[torch.randperm(len(DATA))])


@pytest.mark.parametrize(
    ("make", "stop", "words"),
    [
        (lambda: accelerator(**EXACT).prepare(DataLoader(Stateless(), 3)), 2, "stream"),
        (lambda: with_a_worker(persistent_workers=True), 4, "persistent workers"),
    ],
    ids=["stream", "workers"],
)
def test_a_resume_that_may_draw_other_numbers_warns_once_and_so_do_its_saves(tmp_path, make, stop, words):
    state, run = {"weight": DATA.clone(), "loader": make()}, recordable.Run(tmp_path)
    with pytest.warns(UserWarning, match=f"will not be exact.*{words}") as of_saves:
        for done, _ in enumerate(itertools.islice(state["loader"], stop), 1):
            run.save(done, state | {"weight": DATA + done})
    for file in Path(run.path(stop)).rglob("*.safetensors"):
        if (DATA + stop).numpy().tobytes() in (data := file.read_bytes()):
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.warns(UserWarning, match=f"passing over damage.*loader/.*{words}") as of_resume:
        assert recordable.Run(tmp_path).resume(state | {"loader": make()}) == stop - 1
    assert [sum(words in str(each.message) for each in caught) for caught in (of_saves, of_resume)] == [1, 1]


def samples(folder, loader, stop, first_epoch=lambda loader: loader.iteration, batches_per_epoch=None):
    """Read until step `stop`, with `set_epoch` before each epoch, and save there."""
    run, read = recordable.Run(folder), []
    done = run.resume({"loader": loader})
    for epoch in itertools.count(first_epoch(loader)):
        loader.set_epoch(epoch)
        for batch in itertools.islice(loader, batches_per_epoch):
            read += batch.flatten().tolist()
            if (done := done + 1) == stop:
                run.save(done, {"loader": loader})
                return read


def seeded(**loading):
    torch.manual_seed(0)
    return prepared_loader(**EXACT, **loading)()


@pytest.mark.parametrize("dispatch_batches", [False, True])
def test_a_loop_that_counts_from_0_again_still_finishes_the_interrupted_epoch(tmp_path, dispatch_batches):
    make = functools.partial(seeded, dispatch_batches=dispatch_batches)
    read = samples(tmp_path / "run", make(), 5)
    for stop in (6, 7):
        with pytest.warns(UserWarning, match=r"Ignored set_epoch\(0\).*middle of epoch 1"):
            read += samples(tmp_path / "run", make(), stop, first_epoch=lambda _: 0)
    read += samples(tmp_path / "run", make(), 16)
    assert read == samples(tmp_path / "unbroken", make(), 16)


def test_a_later_epoch_is_read_from_its_start_after_a_resume(tmp_path):
    read = samples(tmp_path / "run", seeded(), 2, batches_per_epoch=2)
    read += samples(tmp_path / "run", seeded(), 6, first_epoch=lambda _: 1, batches_per_epoch=2)
    assert read == samples(tmp_path / "unbroken", seeded(), 6, batches_per_epoch=2)


class InOrder(IterableDataset):
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_is_resumed_twice_in_one_epoch_skips_no_samples(tmp_path, workers):
    def make():
        return accelerator(**EXACT).prepare(DataLoader(InOrder(), 2, num_workers=workers))

    with pytest.warns(UserWarning, match="stream"):
        read = [each for stop in (2, 3, 5, 10) for each in samples(tmp_path, make(), stop)]
    assert read == list(range(20))


def test_a_prepared_loader_loads_as_its_position(tmp_path):
    list(loader := prepared_loader()())
    recordable.save({"loader": loader}, tmp_path)
    assert recordable.load(tmp_path)["loader"]["epoch"] == 1


def fabrics_loader(package="lightning.fabric"):
    return fabric(package).setup_dataloaders(recordable.ResumableLoader(DATA, 3, shuffle=True))


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_takes_a_resumable_loader_which_then_resumes_anywhere(tmp_path, package):
    assert_resumes(tmp_path, lambda: fabrics_loader(package), [1, 4, 6, 8, 9])
    unwrapped = job(tmp_path / "plain", lambda: recordable.ResumableLoader(DATA, 3, shuffle=True), 12, seed=0)
    assert job(tmp_path / "run", fabrics_loader, 12, seed=1) == unwrapped
    assert fabrics_loader(package).dataset is DATA
    assert not isinstance(recordable.ResumableLoader(DATA), DataLoader)


def test_fabrics_loader_goes_back_to_an_earlier_epoch(tmp_path):
    list(loader := fabrics_loader())
    recordable.save(loader, tmp_path)
    later = [str(list(loader)) for _ in range(3)]
    recordable.restore(loader, tmp_path)
    assert [str(list(loader)) for _ in range(3)] == later


def test_fabrics_wrapper_around_a_plain_loader_keeps_its_count_of_epochs(tmp_path):
    def make():
        return fabric().setup_dataloaders(DataLoader(DATA, 3, sampler=DistributedSampler(DATA, 1, 0)))

    assert_resumes(tmp_path, make, [4, 8])


class Counting(IterableDataset):
    """Each rank counts from a number of its own, and keeps where it is."""

    def __init__(self, start):
        self.start = self.next = start

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def on_a_rank(folder):
    rank = torch.distributed.get_rank()
    everyone = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    os.environ.update(everyone, RANK=str(rank), LOCAL_RANK=str(rank))

    def shuffled(**loading):
        return lambda: accelerator(**loading).prepare(DataLoader(range(16), 2, shuffle=True))

    def stream():
        accelerator()
        return accelerate.data_loader.DataLoaderShard(Counting(100 * rank), use_stateful_dataloader=True)

    def batches(name, make_loader, stop, seed):
        torch.manual_seed(seed)
        state, run, read = {"loader": make_loader()}, recordable.Run(folder / name, distributed=True), []
        done = run.resume(state)
        for batch in itertools.islice(itertools.chain(*[state["loader"]] * 3), stop - done):
            read.append(batch.tolist())
            if done + len(read) == stop:
                run.save(stop, state)
        return read

    jobs = [
        (shuffled(), 4),
        (shuffled(**EXACT), 6),
        (shuffled(dispatch_batches=True, **EXACT), 6),
        (stream, 3),
    ]
    outcomes = []
    for number, (make_loader, stop) in enumerate(jobs):
        with warnings.catch_warnings(record=True, action="always") as caught:
            resumed = batches(f"{number}", make_loader, stop, 0) + batches(f"{number}", make_loader, 12, 1)
        is_exact = resumed == batches(f"unbroken {number}", make_loader, 12, 0)
        has_warned = any("position in the epoch" in str(each.message) for each in caught)
        outcomes.append("warned" if has_warned else "exact" if is_exact else "silently wrong")

    ranked = fabric(devices=2, strategy="ddp")
    ranked.launch()
    return outcomes, torch.cat(
        list(ranked.setup_dataloaders(recordable.ResumableLoader(range(8), 2)))
    ).tolist()


def test_on_two_ranks_prepared_loaders_resume_and_fabric_splits_a_resumable_loader_only_once(tmp_path):
    (outcomes, first), (others, second) = on_ranks(2, on_a_rank, tmp_path)
    within = "warned" if accelerate.__version__.startswith("1.11.") else "exact"
    assert outcomes == others == ["exact", within, "exact", within]
    assert sorted(first + second) == list(range(8))
