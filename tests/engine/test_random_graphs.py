"""Random object graphs are trained, saved and restored into fresh ones, and then compared with the originals."""

import contextlib
import random
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import recordable
from tests.engine.differences import differences, entries, has_identity, trail, unreported, walk
from tests.engine.graphs import WRAPPERS, Graph

SEEDS = range(24)
STEPS = 4
ORIGINAL, FRESH = 1, 2
"""The seeds of the initial values."""

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def resume(state, run, **keywords):
    assert run.resume(state, **keywords) == STEPS
    return run.report


def restore(state, run, **keywords):
    return recordable.restore(state, run.path(STEPS), **keywords)


def saved(seed, where, **kind):
    graph = Graph(seed, ORIGINAL, **kind)
    with explained(seed, graph), recordable.Run(where) as run:
        run.resume(graph.state)
        graph.train(STEPS)
        run.save(STEPS, graph.state)
    return graph


@contextlib.contextmanager
def explained(seed, graph):
    """Record the warnings, and add the seed and the graph's outline to any failure."""
    kept = {id(part) for part in graph.kept}
    outline = [
        f"  {'/'.join(path)}: {type(part).__name__}" for path, part in walk(graph.state) if id(part) in kept
    ]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield caught
    except Exception as error:
        error.add_note("\n".join([f"The graph of seed {seed}:", *sorted(outline)]))
        raise


def assert_none(paths, problem):
    lines = sorted("/".join(path) for path in paths)
    assert not lines, "\n  ".join([problem, *lines])


def lists_of_schedulers(state):
    """torch's own `load_state_dict` puts new ones in their place."""
    schedulers = [each for _, each in walk(state) if isinstance(each, torch.optim.lr_scheduler.LRScheduler)]
    lists = [value for each in schedulers for value in vars(each).values() if isinstance(value, list | dict)]
    return {id(each) for each in lists} | {
        id(item) for each in lists for item in each if isinstance(item, dict)
    }


@pytest.fixture(scope="module", params=SEEDS)
def checkpoint(request, tmp_path_factory):
    where = tmp_path_factory.mktemp("run")
    return request.param, where, saved(request.param, where, changing=True, replaceable=True)


@pytest.mark.parametrize(
    ("fill", "keywords"),
    [(resume, {}), (restore, {}), (restore, {"attributes": True})],
    ids=["resume", "restore", "restore with attributes"],
)
def test_the_report_names_whatever_differs_or_was_replaced(checkpoint, fill, keywords):
    seed, where, original = checkpoint
    fresh, as_built = (Graph(seed, FRESH, changing=True, replaceable=True) for _ in range(2))
    swapped = lists_of_schedulers(fresh.state)
    held = [
        (path, value) for path, value in walk(fresh.state) if has_identity(value) and id(value) not in swapped
    ]
    with explained(seed, fresh) as caught, recordable.Run(where) as run:
        report = fill(fresh.state, run, **keywords)

        left = list(differences(original.state, fresh.state))
        reported = (
            report.missing + report.unexpected + report.different + report.replaced + report.overwritten
        )
        assert_none(unreported(original.state, left, reported), f"These differ, and are not in {report}:")
        if fill is resume and not caught:
            assert_none(
                (path for path in left if path[-1] != "training"),
                "These differ, and the resume did not warn:",
            )

        stored = [
            (path, value) for path, value in held if path[-1] in entries(trail(original.state, path)[-2])
        ]
        moved = [path for path, value in stored if trail(fresh.state, path)[-1] is not value]
        assert_none(
            unreported(as_built.state, moved, report.replaced), f"These were replaced, despite {report}:"
        )


@pytest.mark.parametrize("attributes", [True, False], ids=["with attributes", "plain"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_resumed_graph_trains_on_bit_for_bit(seed, attributes, tmp_path):
    original = saved(seed, tmp_path, changing=attributes, replaceable=False)
    rng_state = torch.get_rng_state()
    fresh = Graph(seed, FRESH, changing=attributes, replaceable=False)
    with explained(seed, fresh) as caught, recordable.Run(tmp_path) as run:
        report = resume(fresh.state, run, attributes=attributes)
        assert (report.missing, report.unexpected, report.different) == ([], [], [])
        assert [str(warning.message) for warning in caught] == []
        assert_none(differences(original.state, fresh.state), "These differ after the resume:")

        fresh.train(STEPS)
        torch.set_rng_state(rng_state)
        original.train(STEPS)
        both = [graph.state | {"kept": graph.kept} for graph in (original, fresh)]
        assert_none(differences(*both), "These differ after further training:")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_graph_depends_on_its_seeds_alone(seed):
    def trained(values):
        graph = Graph(seed, values, changing=True, replaceable=True)
        graph.train(STEPS)
        return graph

    first = trained(ORIGINAL)
    with explained(seed, first):
        assert_none(differences(first.state, trained(ORIGINAL).state), "These differ between equal runs:")
        tensors = [(path, value) for path, value in walk(first.state) if isinstance(value, torch.Tensor)]
        assert_none((path for path, value in tensors if not value.isfinite().all()), "These are not finite:")
        assert any(differences(first.state, Graph(seed, FRESH, changing=True, replaceable=True).state))


def test_the_seeds_reach_every_wrapper():
    graphs = [Graph(seed, ORIGINAL, changing=False, replaceable=False) for seed in SEEDS]
    assert {type(part) for graph in graphs for part in graph.kept} >= set(WRAPPERS)


def specimen():
    torch.manual_seed(0)
    net = nn.Linear(2, 2)
    net.register_buffer("cache", torch.zeros(2), persistent=False)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    sources = [torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
    box = SimpleNamespace(
        net=net, tied=net.weight, array=np.zeros(2), recent=deque([(1,)]), last=None, count=0
    )
    box.inner = SimpleNamespace(owner=box, zeros=np.zeros(2))
    box.optimizer, box.sources = optimizer, sources
    return box


PLANTED = [
    ("net/cache", lambda box: box.net.cache.neg_()),
    ("net/cache", lambda box: setattr(box.net, "cache", box.net.cache.int())),
    ("net/training", lambda box: box.net.eval()),
    ("tied", lambda box: box.net.weight.data.add_(1e-7)),
    ("net/bias/requires_grad", lambda box: box.net.bias.requires_grad_(False)),
    ("net/weight", lambda box: setattr(box.net, "weight", nn.Parameter(box.tied.detach().clone()))),
    ("inner/zeros", lambda box: setattr(box.inner, "zeros", box.array)),
    ("inner/owner", lambda box: setattr(box.inner, "owner", specimen())),
    ("optimizer/state/1/exp_avg", lambda box: box.optimizer.state[box.net.bias]["exp_avg"].zero_()),
    ("optimizer/state/1/step", lambda box: box.optimizer.state[box.net.bias].pop("step")),
    ("optimizer/state/strays", lambda box: box.optimizer.state.setdefault(torch.ones(2), {})),
    ("optimizer/param_groups/0/lr", lambda box: box.optimizer.param_groups[0].update(lr=1.0)),
    ("array", lambda box: box.array.fill(1)),
    ("recent/1", lambda box: box.recent.append(2)),
    ("recent/0/0", lambda box: setattr(box, "recent", deque([(2,)]))),
    ("last", lambda box: setattr(box, "last", ())),
    ("count", lambda box: setattr(box, "count", 0.0)),
    ("sources/0", lambda box: torch.rand(1, generator=box.sources[0])),
    ("sources/1", lambda box: box.sources[1].random()),
    ("sources/2", lambda box: box.sources[2].random()),
    ("sources/3", lambda box: box.sources[3].random()),
]


@pytest.mark.parametrize(("path", "plant"), PLANTED, ids=[path for path, _ in PLANTED])
def test_the_comparison_finds_a_planted_difference(path, plant):
    changed = specimen()
    plant(changed)
    assert ["/".join(found) for found in differences(specimen(), changed)] == [path]


@pytest.mark.parametrize(
    ("path", "reported", "covers"),
    [
        ("net/cache", "net", True),
        ("tied", "optimizer/param_groups/0/params/0", True),
        ("recent/0/0", "recent/0", True),
        ("count", "inner/owner/count", True),
        ("net/cache", "net/bias", False),
        ("net/training", "net/cache", False),
        ("net", "net/training", False),
        ("count", "inner", False),
        ("count", "no/such/path", False),
    ],
)
def test_a_reported_path_covers_only_what_lies_at_or_below_it(path, reported, covers):
    assert bool(unreported(specimen(), [tuple(path.split("/"))], [reported])) is not covers
