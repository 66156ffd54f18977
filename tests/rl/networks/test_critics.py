"""Bounded actors and critics Q(s, a), against numbers that are worked out apart."""

import math

import jax
import numpy as np
import pytest
from gymnasium import spaces

from traxel import UsageError
from traxel.models import MLP
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.critics import ActorAndCritics, Deterministic, SquashedGaussian
from traxel.trainer.schedules.scheduled import Clock

BOX = spaces.Box(np.float32([0, -3]), np.float32([10, 1]))


def density(sample, mean, std):
    """The slope of the distribution function."""
    low, high = (math.erf((math.atanh(sample + step) - mean) / std / 2**0.5) / 2 for step in (-1e-6, 1e-6))
    return (high - low) / 2e-6


def test_a_squashed_gaussians_log_prob_is_that_of_its_samples():
    distribution, parameters = SquashedGaussian(BOX), np.tile(np.float32([0.5, -1, math.log(0.3), -0.5]), (5, 1))
    samples, log_probs = jax.jit(distribution.sample_and_log_prob)(parameters, jax.random.key(0))
    expected = [math.log(density(a, 0.5, 0.3) * density(b, -1, math.exp(-0.5))) for a, b in samples.tolist()]
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(distribution.log_prob)(parameters, samples), expected, atol=1e-4)
    action = jax.jit(distribution.greedy_action)(parameters)[0]
    np.testing.assert_allclose(action, [5 + 5 * math.tanh(0.5), -1 + 2 * math.tanh(-1)], rtol=1e-5)


def test_it_stays_exact_at_the_bounds_and_clips_its_log_std():
    sample_and_log_prob = jax.jit(SquashedGaussian(spaces.Box(-1, 1, (1,))).sample_and_log_prob)
    key = jax.random.key(0)
    (centred,), (far,) = (sample_and_log_prob(np.float32([[mean, -99]]), key)[1] for mean in (0, 50))
    # tanh's slope at 50 is 4 exp(-100).
    assert far - centred == pytest.approx(100 - math.log(4))
    assert centred == pytest.approx(20 - math.log(2 * math.pi) / 2 - jax.random.normal(key, (1, 1))[0, 0] ** 2 / 2)


def test_a_deterministic_actor_explores_uniformly_and_then_near_its_own_action():
    network = ActorAndCritics(BOX, BOX, BodySettings(MLP((2,))), is_deterministic=True)
    assert isinstance(network.distribution, Deterministic)
    actor, parameters = network.exploring_actor(4000, 0.1), np.tile(np.float32([math.atanh(0.5), 9]), (8000, 1))

    def collect(key):
        return network.distribution.sample(parameters, actor.collecting_noise(key, (8000, 1), Clock(0.0))[:, 0])

    uniform, own = np.split(np.asarray(jax.jit(collect)(jax.random.key(0))), 2)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1], axis=0).T, [[-1, -0.5, 0, 1]] * 2, atol=0.05)
    assert (own[:, 0].mean(), own[:, 0].std(), own.max()) == pytest.approx((0.5, 0.1, 1), abs=0.005)


def test_the_value_is_the_least_q_of_the_greedy_action():
    network = ActorAndCritics(spaces.Discrete(2), spaces.Box(-1, 1, (1,)), BodySettings(MLP((1,))))
    weights, state = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(network.init, jax.random.key(0))
    )
    weights["policy_head"]["bias"][0] = math.atanh(0.5)
    for name, kernel in {"critic_0": [1, 2, 4], "critic_1": [3, 0, 2]}.items():
        weights[name]["layers"]["dense_0"]["kernel"][:, 0], weights[name]["output"]["kernel"][:] = kernel, 1
    np.testing.assert_allclose(jax.jit(network.apply)(weights, state, np.arange(2)).value, [3, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (spaces.Discrete(2), "needs Box actions"),
        (spaces.Dict({"a": BOX}), "needs Box actions"),
        (spaces.Box(0, 5, (1,), int), "holds whole numbers"),
        (spaces.Box(0, np.inf, (1,)), "need bounds"),
    ],
)
def test_other_actions_are_refused(actions, message):
    with pytest.raises(UsageError, match=message):
        ActorAndCritics(BOX, actions, BodySettings())
