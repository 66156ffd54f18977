import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from traxel.rl.algorithms.ppo.learning import clipped_objective, next_values, value_error
from traxel.rl.algorithms.returns import explained_variance, generalized_advantage
from traxel.rl.algorithms.shuffling import random_orders
from traxel.rl.networks.normalization import Moments, RewardScale
from traxel.rl.types import Rollout

pytestmark = pytest.mark.smoke
numbers = arrays(np.float32, (6, 2), elements=st.floats(-5, 5, width=32))
flags = arrays(bool, (6, 2))
compiled_advantage = jax.jit(generalized_advantage)


@jax.jit
def doubled_next_observations(rollout, windows):
    return next_values(lambda row: 2 * row, rollout, windows, 2 * rollout.observation)


@given(numbers, numbers, flags, flags, flags)
def test_each_next_value_is_that_of_the_next_observation(seen, others, terminated, truncated, is_edited):
    # A step's next observation is the next step's, unless its episode ends or the user's code has changed it.
    reached = np.where(terminated | truncated | is_edited, others, np.roll(seen, -1, axis=0))
    found = doubled_next_observations(Rollout(seen, (), seen, terminated, truncated, reached), reached)
    np.testing.assert_allclose(found[~terminated], 2 * reached[~terminated], atol=1e-30)


def test_the_value_is_worked_out_anew_only_at_a_cut_and_at_the_end():
    seen, never = np.zeros((6, 2), np.float32), np.zeros((6, 2), bool)
    truncated, terminated = never.copy(), never.copy()
    truncated[1, 0] = terminated[3, 1] = True
    found = doubled_next_observations(Rollout(seen, (), seen, terminated, truncated, seen), seen + 1)
    assert found[:, 0].tolist() == [0, 2, 0, 0, 0, 2]


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
def test_a_time_limit_bootstraps_and_nothing_leaks_across_an_end(terminated, truncated, target):
    def column(*values):
        return jnp.array(values)[:, None]

    # The episode ends in a state worth 10. The next starts in one worth -5, and pays 100.
    ends = column(terminated, 0) > 0, column(truncated, 0) > 0
    advantage = generalized_advantage(column(1.0, 100), column(2.0, -5), column(10.0, 0), *ends, 0.9, 0.95)
    assert advantage[0, 0] + 2 == pytest.approx(target)


@given(numbers, numbers, numbers, flags, flags, st.floats(0, 1), st.floats(0, 1))
def test_advantage_is_the_discounted_sum_of_errors(reward, value, next_value, terminated, truncated, gamma, lambda_):
    expected = np.zeros((6, 2))
    for start, env in np.ndindex(6, 2):
        for t in range(start, 6):
            error = reward[t, env] + (0 if terminated[t, env] else gamma * next_value[t, env]) - value[t, env]
            expected[start, env] += (gamma * lambda_) ** (t - start) * error
            if terminated[t, env] or truncated[t, env]:
                break
    actual = compiled_advantage(reward, value, next_value, terminated, truncated, gamma, lambda_)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_objective_clips_gains_but_not_losses():
    objective = clipped_objective(jnp.array([1.5, 1.5, 0.5, 0.5, 1.1]), jnp.array([2.0, -2, 2, -2, 2]), 0.2)
    np.testing.assert_allclose(objective, [2.4, -3, 1, -1.6, 2.2], rtol=1e-6)


@pytest.mark.parametrize(("clip", "errors"), [(None, [1, 49]), (0.5, [12.25, 49])])
def test_value_clipping_takes_the_worse_error(clip, errors):
    assert value_error(jnp.array([3.0, -3]), jnp.zeros(2), jnp.array([4.0, 4]), clip).tolist() == errors


def test_explained_variance():
    target = jnp.array([0.0, 4.0])
    assert [explained_variance(value, target) for value in (target, target / 2, 0 * target)] == [1, 0.75, 0]
    assert explained_variance(target, jnp.ones(2)) == 0


@pytest.mark.parametrize("n_items", [1, 2, 7, 64, 1009, 2048])
def test_orders_are_permutations(n_items):
    orders = np.asarray(random_orders(jax.random.key(0), 3, n_items))
    np.testing.assert_array_equal(np.sort(orders), np.tile(np.arange(n_items), (3, 1)))


def test_any_two_items_share_a_minibatch_as_often_as_chance_has_it():
    orders = np.asarray(random_orders(jax.random.key(0), 4000, 128))
    minibatch_of = np.argsort(orders) // 32
    together = (minibatch_of[:, :, None] == minibatch_of[:, None, :]).mean(axis=0)
    np.testing.assert_allclose(together[~np.eye(128, dtype=bool)], 31 / 127, atol=0.035)
    np.testing.assert_allclose((minibatch_of == 0).mean(axis=0), 1 / 4, atol=0.035)


def test_moments_of_uneven_batches_far_from_zero():
    data = np.random.default_rng(0).normal([1000, -3], [0.5, 20], (300, 2)).astype(np.float32)
    moments = Moments.empty((2,))
    for batch in np.split(data, [1, 100]):
        moments = moments.including(jnp.asarray(batch))
    np.testing.assert_allclose(moments.standardize(data), (data - data.mean(0, float)) / data.std(0, float), atol=2e-3)
    assert moments.standardize(jnp.array([[0.0, 1e9]])).tolist() == [[-10, 10]]


def test_rewards_are_scaled_by_the_spread_of_returns_that_restart_with_episodes():
    scale = RewardScale.empty(1)
    for done in ([[False], [False]], [[True], [False]]):
        scale = scale.including(jnp.full((2, 1), 4.0), jnp.array(done), gamma=0.5)
    assert scale.scale(jnp.array([[3.0]])).item() == pytest.approx(3 / np.std([4, 6, 7, 4]))
