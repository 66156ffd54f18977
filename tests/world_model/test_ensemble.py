import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from traxel import UsageError, models, rl, supervised, world_model
from traxel.models.world.changes import Changes
from traxel.models.world.ensemble import Forecast
from traxel.models.world.ranges import as_range


class Drift(rl.CompiledEnv):
    """The first element moves by the action. The second moves at random, with a standard deviation of 0.5."""

    observation_space, action_space, max_episode_steps = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, ()), 4

    def reset(self, key):
        start = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return start, start

    def step(self, state, action, key):
        after = state + jnp.stack([action, 0.5 * jax.random.normal(key)])
        return rl.EnvStep(after, after, -jnp.square(state[0]), after[0] > 1.5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensemble")
    model = models.MLPWorldModel((8,), head_width=32, n_members=3, n_head_layers=2)
    inputs = world_model.episode_inputs(env_name=Drift, n_steps=3000, window=2)
    options = {"loss_fn": world_model.world_model_loss, "eval_frequency": 800, "random_seed": 0}
    supervised.train(folder, model, inputs, steps=800, lr_schedule_fn=0.005, **options)
    return traxel.load_world_model(folder), inputs.eval_data


@pytest.mark.slow
def test_samples_are_as_noisy_as_the_world_and_the_temperature_scales_that(trained):
    starts, actions = np.zeros((1000, 1, 2)), np.full((1000, 1), 0.5)
    cold, warm, hot = (trained[0].predict(starts, actions, temperature=t).observations[:, 0] for t in (0, 0.5, 1))
    np.testing.assert_allclose(cold, [[0.5, 0]] * 1000, atol=0.1)
    assert hot[:, 0].std() < 0.08
    assert hot[:, 1].std() == pytest.approx(0.5, abs=0.07)
    np.testing.assert_allclose(warm - cold, (hot - cold) / 2, atol=1e-5)


@pytest.mark.slow
def test_it_learns_rewards_and_ends(trained):
    _, rewards, terminations = trained[0].predict([[[0, 0]], [[1, 0]], [[1, 0]]], [[1], [-1], [1]])
    np.testing.assert_allclose(rewards[:, 0], [0, -1, -1], atol=0.25)
    np.testing.assert_allclose(terminations[:, 0], [0, 0, 1], atol=0.1)


@pytest.mark.slow
def test_members_disagree_far_more_off_the_data_than_on_it(trained):
    model, held_out = trained
    starts, actions = np.random.default_rng(0).uniform(-1, 1, (1000, 1, 2)), np.zeros((1000, 1))
    on, off = (model.predict(starts + shift, actions).disagreements.mean() for shift in (0, 15))
    assert off > 10 * on > 0
    assert on / 2 < model.evaluate(held_out, [world_model.disagreement])["disagreement"] < 2 * on


def test_disagreement_and_the_draw_of_a_member_by_hand():
    changes = Changes.of(as_range(spaces.Box(-99, 99, (2,))), jnp.array([10.0, 1.0]), jnp.zeros((2, 2), bool))
    forecast = Forecast(changes, jnp.array([[[1.0, 0.0], [7.0, 8.0]]] * 100))  # They deviate by 3 and by 4.
    np.testing.assert_allclose(forecast.disagreement(), np.sqrt((9 + 16) / 2), rtol=1e-6)
    drawn = jax.jit(forecast.follow)(jnp.ones((100, 2)), jax.random.key(0), 1.0)
    assert np.unique(drawn, axis=0).tolist() == [[11, 1], [71, 9]]


def test_a_single_network_has_no_disagreement_to_measure():
    with pytest.raises(UsageError, match="Set n_members to 2 or more"):
        world_model.disagreement({"observation_loss": np.zeros((1, 2))}, np.zeros((1, 2, 2)))
