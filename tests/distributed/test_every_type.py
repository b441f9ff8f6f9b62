"""Any state survives the union: when all ranks have it, and when only a later rank does."""

from contextlib import chdir
from unittest import mock

import pytest
import torch.distributed as dist

import recordable
from recordable.distributed.inventory import OwnTree
from tests.codecs.likeness import assert_same
from tests.distributed.launch import on_ranks
from tests.distributed.stages import heard
from tests.engine.differences import differences
from tests.engine.graphs import Graph
from tests.format import goldens

CASES = (
    *(
        "experiment",
        "modules",
        "numpy",
        "pickled",
        "protocol",
        "python",
        "quantized",
        "subclasses",
        "tensors",
    ),
    *("dataset", "omegaconf", "pandas", "scipy", "sklearn", "tokenizers", "torchdata"),
)
MANNERS = {"on all": (0, 1, 2), "on later ranks": (1, 2)}


def unlike_digests(tree, digests=OwnTree._digests):
    """Equal records are sent once and never looked into, which would leave little to test."""
    return {file: digest + bytes([dist.get_rank()]) for file, digest in digests(tree).items()}


def save_together(value, holders, where, **options):
    state = {"value": value} if dist.get_rank() in holders else {}
    with mock.patch.object(OwnTree, "_digests", unlike_digests):
        recordable.save(state, where, distributed=True, **options)


def golden_cases(scratch, holders):
    (folder := scratch / str(rank := dist.get_rank())).mkdir()
    for name in (each for each in CASES if not goldens.lacking(each)):
        case, where = goldens.case(name), scratch / name
        options = getattr(case, "load_options", dict)()
        options["provide"] = {f"value/{path}": each for path, each in options.get("provide", {}).items()}
        with chdir(folder), heard():
            expected, live = case.facts(case.build(0)), {"value": case.build(1)} if rank in holders else {}
            save_together(case.build(0), holders, where, **getattr(case, "SAVE_OPTIONS", {}))
            recordable.restore(live, where, distributed=True, allow_pickle=options.get("allow_pickle"))
            if rank in holders:
                assert_same(expected, case.facts(live["value"]))
            if rank == 0:
                assert_same(expected, case.facts(recordable.load(where, **options)["value"]))


@pytest.mark.parametrize("manner", MANNERS)
def test_the_values_of_the_golden_checkpoints_come_back(tmp_path, manner):
    on_ranks(3, golden_cases, tmp_path, MANNERS[manner])


def random_graphs(where, holders):
    for seed in range(12):
        original, together, alone = (
            Graph(seed, values, changing=True, replaceable=True) for values in (1, 2, 2)
        )
        original.train(4)
        own, live = (
            where / f"{seed}-{dist.get_rank()}",
            {"value": together.state} if dist.get_rank() in holders else {},
        )
        with heard() as said:
            recordable.save({"value": original.state}, own)
            save_together(original.state, holders, where / str(seed))
            expected = recordable.restore(reference := {"value": alone.state}, own, attributes=True)
            report = recordable.restore(live, where / str(seed), attributes=True, distributed=True)
        assert not [each for each in said if each.startswith("Only rank")], seed
        if live:
            assert (report, list(differences(reference, live))) == (expected, []), seed


@pytest.mark.parametrize("manner", MANNERS)
def test_a_random_training_program_is_restored_just_as_from_a_folder_of_its_own(tmp_path, manner):
    on_ranks(3, random_graphs, tmp_path, MANNERS[manner])
