"""A world that a tiny model can learn exactly."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.networks import tiny_lm
from traxel import models, rl, supervised, world_model
from traxel.trainer import Monitor


class Corridor(rl.CompiledEnv):
    """Places 1 to 5. Action 1 goes right, and 0 left but never past 1. Reaching 5 pays 3 and ends the episode."""

    observation_space, action_space, max_episode_steps = spaces.Discrete(5, start=1), spaces.Discrete(2), 12

    def reset(self, key):
        place = jax.random.randint(key, (), 1, 4)
        return place, place

    def step(self, place, action, key):
        place = jnp.maximum(place + 2 * action - 1, 1)
        return rl.EnvStep(place, place, 3.0 * (place == 5), place == 5)


class Dashboard(Corridor):
    """The corridor, seen through every kind of space at once."""

    observation_space = spaces.Dict(
        place=spaces.Discrete(5, start=1),
        gauges=spaces.Tuple([spaces.Box(-jnp.inf, jnp.inf, (1,)), spaces.MultiBinary(1)]),
        wheels=spaces.MultiDiscrete([2, 3]),
        screen=spaces.Box(0, 255, (1, 2), jnp.uint8),
    )

    @staticmethod
    def show(place):
        """Takes an array of places, of any shape."""
        column = place[..., None]
        return {
            "place": place,
            "gauges": (10.0 * column, (column > 2).astype("int8")),
            "wheels": jnp.stack([place % 2, place % 3], axis=-1),
            "screen": jnp.stack([50 * column, 255 - 50 * column], axis=-1).astype("uint8"),
        }

    def reset(self, key):
        place, _ = super().reset(key)
        return place, self.show(place)

    def step(self, place, action, key):
        step = super().step(place, action, key)
        return step._replace(observation=self.show(step.observation))


class Lamps(Corridor):
    """The corridor, seen as bytes with two axes whose bounds differ."""

    observation_space = spaces.Box(0, np.uint8([[255, 5]]), (1, 2), np.uint8)

    def reset(self, key):
        place, _ = super().reset(key)
        return place, jnp.uint8([[50 * place, place]])

    def step(self, place, action, key):
        step = super().step(place, action, key)
        return step._replace(observation=jnp.uint8([[50 * step.state, step.state]]))


def logged_ramps(n_elements):
    """Ten episodes go 0, 1, 2, 3 whatever the action. The next step pays 3 and ends them, and its 4 is not logged."""
    places = np.arange(40) % 4
    return {
        "observations": places[:, None].repeat(n_elements, axis=1).astype(np.float32),
        "actions": np.linspace(-1, 1, 40)[:, None],
        "rewards": 3.0 * (places == 3),
        "terminals": places == 3,
        "timeouts": np.zeros(40, bool),
    }


def assert_knows_the_ramps_end(run, n_elements):
    prediction = traxel.load_world_model(run).predict(np.full((1, 1, n_elements), 2), np.zeros((1, 2, 1)))
    np.testing.assert_allclose(prediction.observations[0, :, 0], [3, 4], atol=0.3)
    np.testing.assert_allclose(prediction.rewards, [[0, 3]], atol=0.5)
    np.testing.assert_allclose(prediction.terminations, [[0, 1]], atol=0.2)


def tiny_world_model(**options):
    return models.SerializedModel(tiny_lm(8, max_len=64), **options)


def tiny_serialized_policy(**options):
    sizes = {"vocab_size": 8, "d_model": 8, "d_ff": 8, "n_layers": 2, "n_heads": 2, "max_len": 64, "dropout": 0}
    return models.SerializedPolicy(**sizes | options)


def small_simple(env="CartPole-v1", output_dir=None, **settings):
    defaults = {
        "random_seed": 0,
        "model": models.MLP((8,), "tanh", out_activation=True),
        "world_model": models.MLPWorldModel((8,), head_width=8),
        "n_interactions_per_epoch": 16,
        "n_world_model_updates": 150,
        "world_model_batch_size": 8,
        "replay_capacity": 100,
        "n_simulated_epochs": 2,
        "n_simulated_envs": 2,
        "simulated_horizon": 4,
        "n_passes": 1,
        "n_eval_episodes": 0,
    }
    return world_model.SimPLe(env, output_dir=output_dir, **defaults | settings)


def tiny_ensemble():
    return models.MLPWorldModel((8,), head_width=16, n_members=2, n_head_layers=1)


def small_mbpo(env="Pendulum-v1", output_dir=None, **settings):
    defaults = {
        "random_seed": 0,
        "model": models.MLP((8,), out_activation=True),
        "world_model": tiny_ensemble(),
        "n_interactions_per_epoch": 16,
        "n_world_model_updates": 3,
        "world_model_batch_size": 8,
        "n_simulated_steps": 100,
        "batch_size": 8,
        "min_replay_size": 16,
        "replay_capacity": 100,
        "n_eval_episodes": 0,
    }
    return world_model.MBPO(env, output_dir=output_dir, **defaults | settings)


def train_unscored(folder, model, inputs, steps, learning_rate=0.01):
    """Compiles no evaluation, and no `srl_eval`."""
    task = supervised.TrainTask(inputs.train_data, learning_rate=learning_rate, batch_size=inputs.batch_size)
    with supervised.Loop(model, task, None, folder, random_seed=0) as loop:
        loop.run(steps)
    return loop


def train_tiny_ensemble(folder, env):
    """It has hardly learned anything."""
    inputs = world_model.episode_inputs(env_name=env, n_steps=100, window=2, batch_size=8, eval_fraction=0)
    supervised.train(folder, tiny_ensemble(), inputs, loss_fn=world_model.world_model_loss, steps=5, random_seed=0)
    return folder


def imagining(make, env, model_run, output_dir=None, n_imagined_steps=16, **settings):
    """The policy keeps the small network that `make` gives it."""
    start = {"init_policy_from_world_model_output_dir": model_run, "world_model_towers": "none"}
    return make(env, output_dir, n_imagined_steps=n_imagined_steps, **start | settings)


class CutError(Exception):
    pass


class Cutter(Monitor):
    """While it is `cutting`, it saves after the next epoch or part of a phase, and then fails."""

    _is_on = False

    @contextlib.contextmanager
    def cutting(self):
        self._is_on = True
        with pytest.raises(CutError):
            yield
        self._is_on = False

    def on_progress(self, trainer):
        if self._is_on:
            trainer.save()
            raise CutError
