"""Each port against Gymnasium's own environment, step by step."""

import gymnasium
import jax
import numpy as np
import pytest

from traxel.rl.envs.jax.ports import find_port

IDS = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
pytestmark = pytest.mark.smoke


def pump(env, observation):
    """Pushes with the motion, which reaches the walls, the speed limits and the goals."""
    is_forward = observation[-1] >= 0
    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        return (env.action_space.n - 1) * is_forward
    return env.action_space.high if is_forward else env.action_space.low


@pytest.mark.parametrize("name", IDS)
def test_every_step_matches(name):
    env, port = gymnasium.make(name), find_port(gymnasium.make(name))
    step = jax.jit(lambda state, action: port.step(state, action, jax.random.key(0)))
    env.action_space.seed(0)
    n_terminations = 0
    for episode in range(8):
        observation, _ = env.reset(seed=episode)
        terminated = truncated = False
        while not (terminated or truncated):
            action = pump(env, observation) if episode % 2 else env.action_space.sample()
            ours = step(np.array(env.unwrapped.state, np.float32), action)
            observation, reward, terminated, truncated, _ = env.step(action)
            np.testing.assert_allclose(ours.observation, observation, rtol=1e-4, atol=1e-5)
            np.testing.assert_allclose(ours.state, np.array(env.unwrapped.state, np.float32), rtol=1e-4, atol=1e-5)
            assert (float(ours.reward), bool(ours.terminated)) == (pytest.approx(reward, abs=1e-4), terminated)
        n_terminations += terminated
    assert (n_terminations > 0) == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", IDS)
def test_spaces_limits_and_starts_match(name):
    env, port = gymnasium.make(name), find_port(gymnasium.make(name))
    assert (port.observation_space, port.action_space) == (env.observation_space, env.action_space)
    assert type(port).max_episode_steps == env.spec.max_episode_steps
    ours = np.asarray(jax.vmap(port.reset)(jax.random.split(jax.random.key(0), 3000))[1])
    theirs = np.array([env.reset(seed=seed)[0] for seed in range(3000)])
    deciles = np.linspace(0, 1, 11)
    gap = np.abs(np.quantile(ours, deciles, axis=0) - np.quantile(theirs, deciles, axis=0))
    assert np.all(gap <= 0.06 * np.ptp(theirs, axis=0))


def test_the_port_follows_the_registration_and_not_the_id():
    assert find_port(gymnasium.make("CartPole-v0")).max_episode_steps == 200
    assert find_port(gymnasium.make("Pendulum-v1", g=3.0)) is None
    assert (
        find_port(gymnasium.make(gymnasium.envs.registration.EnvSpec("CartPole-v1", "tests.support.envs:Counter")))
        is None
    )
