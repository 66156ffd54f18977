"""Dict and Tuple actions reach every kind of environment, and are played again by a resume."""

import contextlib

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.rl.collectors.test_masks import collect
from tests.support.scripted_envs import Mixer
from traxel.rl import CompiledEnv, EnvStep
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.types import Action, Actor
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named


class CompiledMixer(CompiledEnv):
    observation_space, action_space = Mixer.observation_space, Mixer.action_space

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, total, action, key):
        total += 100 * action["gear"] + action["pedals"][0] + 10 * action["pedals"][1][1]
        return EnvStep(total, total, 0, False)


def act(weights, state, carry, observation, noise):
    action = {"gear": jnp.array([1, 3]), "pedals": (jnp.array([0.5, 4.0]), jnp.array([[0, 2], [1, 3]]))}
    return Action(noise, action), carry


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Mixer, {}),
        (Mixer, {"n_workers": 1, "work_beside_workers": True}),
        (lambda: SyncVectorEnv([Mixer] * 2), {}),
        (CompiledMixer, {}),
    ],
)
def test_nested_actions_arrive_and_resume(make, settings):
    env = open_env(make, EnvSettings(n_envs=2, **settings))
    with contextlib.closing(env) if hasattr(env, "close") else contextlib.nullcontext():
        actor = Actor(act, lambda key, shape: jnp.zeros(shape))
        collector = make_collector(env, actor, Devices(1), (2, 2), CollectionSettings())
        collector.start(0)
        fresh = to_named(collector.state())
        collect(collector)
        saved = to_named(collector.state())
        for state, n_steps in (fresh, 2), (saved, 4):
            assert collector.resume(0, state) is None
            np.testing.assert_array_equal(
                collect(collector).next_observation[-1, :, 0], [120.5 * n_steps, 334 * n_steps]
            )
