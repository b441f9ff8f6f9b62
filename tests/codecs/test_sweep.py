"""All of torch's layers, optimizers and schedulers. They are discovered, so a new one cannot be missed."""

import json
import warnings

import pytest

import recordable
from tests import processes
from tests.codecs import sweep


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, expected = tmp_path_factory.mktemp("sweep"), {}
    for case in sweep.CASES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "Saved without")
            try:
                subject = sweep.build(case, seed=1)
                sweep.use(case, subject)
                recordable.save(subject, folder / case)
                expected[case] = sweep.behaviour(case, subject)
            except Exception as error:
                expected[case] = error
    return expected, json.loads(processes.run("-m", sweep.__name__, folder).stdout)


@pytest.mark.parametrize("case", sweep.CASES)
@pytest.mark.slow
def test_it_behaves_bit_for_bit_the_same_in_a_new_process_after_load_and_after_restore(case, outcomes):
    expected, actual = outcomes
    if isinstance(expected[case], Exception):
        raise expected[case]
    assert {way: each[case] for way, each in actual.items()} == dict.fromkeys(
        ("load", "restore"), expected[case]
    )


def test_the_sweep_finds_torchs_classes():
    kinds = [case.partition("-")[0] for case in sweep.CASES]
    assert kinds.count("layer") > 150 and kinds.count("optimizer") > 13 and kinds.count("scheduler") > 15
