"""A new compiled environment: a paddle must catch a falling ball. From the repository's root:

traxel train-rl --config_file=examples/ppo_catch.gin --output_dir=runs/catch
"""

from typing import NamedTuple

import gin
import jax
import jax.numpy as jnp
from gymnasium import spaces

from traxel import rl


class Court(NamedTuple):
    ball_row: jax.Array
    ball_column: jax.Array
    paddle_column: jax.Array


@gin.configurable
class Catch(rl.CompiledEnv):
    """The paddle goes left, stays or goes right. A catch earns 1 and a miss -1."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, n_rows=10, n_columns=5):
        self._n_rows, self._n_columns = n_rows, n_columns
        self.observation_space = spaces.Box(0, 1, (n_rows, n_columns))

    def reset(self, key):
        court = Court(jnp.int32(0), jax.random.randint(key, (), 0, self._n_columns), jnp.int32(self._n_columns // 2))
        return court, self._picture(court)

    def step(self, court, action, key):
        paddle_column = jnp.clip(court.paddle_column + action, 0, self._n_columns - 1)
        court = Court(court.ball_row + 1, court.ball_column, paddle_column)
        has_landed = court.ball_row == self._n_rows - 1
        reward = has_landed * jnp.where(paddle_column == court.ball_column, 1, -1)
        return rl.EnvStep(court, self._picture(court), reward, terminated=has_landed)

    def _picture(self, court):
        blank = jnp.zeros((self._n_rows, self._n_columns))
        return blank.at[court.ball_row, court.ball_column].set(1).at[-1, court.paddle_column].set(1)
