"""A model that is a function of a key starts from weights that the run's seed chooses."""

import functools

import equinox
import jax
import numpy as np
import pytest
from flax import nnx

import traxel
from tests.support.runs import assert_identical, blobs, small_loop, small_ppo
from traxel.models.adapters import as_model, instantiate

pytestmark = pytest.mark.smoke
INPUTS = blobs(5)[0]


class Net(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.dense(x)


def in_equinox(key):
    return equinox.nn.Linear(4, 3, key=key)


@pytest.mark.parametrize(
    "make",
    [
        Net,
        in_equinox,
        functools.partial(equinox.nn.Linear, 4, 3),
        functools.partial(nnx.Linear, 4, 3),
        lambda k: Net(nnx.Rngs(k)),
    ],
)
def test_the_key_chooses_the_weights(make):
    init = jax.jit(as_model(instantiate("model", make)).init)
    first, again, other = (jax.tree.leaves(init(jax.random.key(seed), INPUTS)[0])[-1] for seed in (1, 1, 2))
    assert_identical(first, again)
    assert not np.isclose(first, other).any()


def test_seeds_differ_and_a_run_loads_with_or_without_the_function(tmp_path):
    with small_loop(model=in_equinox, random_seed=1) as other, small_loop(tmp_path, model=in_equinox) as loop:
        assert not np.isclose(loop.weights["weight"], other.weights["weight"]).any()
        loop.run(2)
        expected = INPUTS @ np.array(loop.weights["weight"]).T + np.array(loop.weights["bias"])
    for model in (None, in_equinox):
        np.testing.assert_allclose(traxel.load_model(tmp_path, model)(INPUTS), expected, atol=1e-6)


def test_the_two_bodies_of_a_policy_start_apart():
    with small_ppo(model=Net) as ppo:
        weights = ppo.state.weights
    assert not np.isclose(weights["torso"]["dense"]["kernel"], weights["value_torso"]["dense"]["kernel"]).any()
