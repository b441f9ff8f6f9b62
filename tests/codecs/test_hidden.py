"""A random generator that a class leaves out of its state is never lost without a word."""

import random

import numpy as np
import pytest

import recordable

pytestmark = pytest.mark.filterwarnings("error")


class Sampler:
    def __init__(self, seed):
        self.seed, self.generator, self.cache = seed, np.random.default_rng(seed), np.zeros(3)


class Dropping(Sampler):
    def __getstate__(self):
        return {"seed": self.seed}


class Reducing(Sampler):
    def __reduce__(self):
        return type(self), (self.seed,)


class Converting:
    def __init__(self):
        self.generator = random.Random(0)

    def __getstate__(self):
        return {"position": self.generator.getstate()}


@pytest.mark.parametrize("cls", [Dropping, Reducing])
def test_a_run_warns_once_of_a_generator_that_is_left_out(tmp_path, cls):
    run, state = recordable.Run(tmp_path), {"sampler": cls(0)}
    with pytest.warns(UserWarning, match="not be exact: the random generator sampler/generator is left out"):
        run.save(1, state)
    run.save(2, state)


def test_one_that_is_stored_elsewhere_or_in_another_form_is_not_warned_of():
    sampler = Dropping(0)
    loaded = recordable.loads(recordable.dumps([sampler, sampler.generator, Converting()]))
    assert loaded[1].random() == sampler.generator.random()
