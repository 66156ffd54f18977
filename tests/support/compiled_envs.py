"""Tiny JAX environments whose right answers are known."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

from traxel.rl import CompiledEnv, EnvStep


class CompiledCounter(CompiledEnv):
    """Observes (steps so far, a number drawn at the reset), pays `reward`, and ends after `length` steps."""

    observation_space = spaces.Box(0, 1000, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, truncates=False):
        self.length, self.reward, self.truncates = length, reward, truncates
        self.max_episode_steps = length if truncates else None

    def reset(self, key):
        state = jnp.array([0, jax.random.randint(key, (), 0, 1000)], jnp.float32)
        return state, state

    def step(self, state, action, key):
        state = state.at[0].add(1)
        return EnvStep(state, state, self.reward, (state[0] >= self.length) & (not self.truncates))


class Probe(CompiledEnv):
    """Shows a coin, -1 or 1, throughout `length` steps. `pay(coin, action, step)` gives the reward."""

    observation_space = spaces.Box(-2, 2, (2,))

    def __init__(self, pay, action_space=None, length=1, truncates=False):
        self.pay, self.length, self.truncates = pay, length, truncates
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, key):
        state = jnp.array([jax.random.rademacher(key, ()), 0], jnp.float32)
        return state, state

    def step(self, state, action, key):
        reward, is_over = self.pay(state[0], action, state[1]), state[1] + 1 >= self.length
        if self.truncates:  # The final observation is like a first one, so its value is learned too.
            return EnvStep(state, state, reward, False, True)
        state = state.at[1].add(1)
        return EnvStep(state, state, reward, is_over)
