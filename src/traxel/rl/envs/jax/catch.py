"""The JAX port of Catch."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from traxel.rl.envs.host.catch import SIDE, WHITE
from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep


class Catch(CompiledEnv):
    """State: the ball's row and column, and the paddle's column."""

    observation_space = spaces.Box(0, WHITE, (SIDE, SIDE, 1), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jnp.array([0, jax.random.randint(key, (), 0, SIDE), SIDE // 2])
        return state, self._frame(state)

    def step(self, state: Array, action: Array, key: PRNGKeyArray) -> EnvStep:
        row, column, paddle = state
        row, paddle = row + 1, jnp.clip(paddle + action - 1, 0, SIDE - 1)
        state, has_landed = jnp.stack([row, column, paddle]), row == SIDE - 1
        reward = has_landed * jnp.where(paddle == column, 1.0, -1.0)
        return EnvStep(state, self._frame(state), reward, has_landed)

    @staticmethod
    def _frame(state: Array) -> Array:
        row, column, paddle = state
        rows, columns, _ = np.indices((SIDE, SIDE, 1))
        is_lit = ((rows == row) & (columns == column)) | ((rows == SIDE - 1) & (columns == paddle))
        return is_lit * jnp.uint8(WHITE)
