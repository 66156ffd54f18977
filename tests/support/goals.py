"""Goal environments."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from traxel.rl import CompiledEnv, EnvStep


def goal_space(goal):
    return spaces.Dict(achieved_goal=goal, desired_goal=goal)


class Counting(gymnasium.Env):
    """It achieves (its seed's number, its step). The reward is linear, so it shows which goals it was computed for."""

    observation_space, action_space = goal_space(spaces.Box(-1, 1e6, (2,))), spaces.Discrete(2)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 10 * achieved_goal[..., 1] + desired_goal[..., 1]

    def reset(self, *, seed=None, options=None):
        self.achieved = np.float32([seed % 1_000_000, 0])
        return self.observation(), {}

    def step(self, action):
        self.achieved = self.achieved + np.float32([0, 1])
        observation = self.observation()
        return observation, self.compute_reward(**observation, info={}), self.achieved[1] == 4, False, {}

    def observation(self):
        return {"achieved_goal": self.achieved, "desired_goal": np.float32([-1, -1])}

    def action_masks(self):
        return [True, False]


class Point(CompiledEnv):
    """Moves in a square. Each step that ends far from the goal costs 1."""

    observation_space, action_space = goal_space(spaces.Box(-1, 1, (2,))), spaces.Box(-1, 1, (2,))
    max_episode_steps = 10

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (jnp.linalg.norm(achieved_goal - desired_goal) > 0.15)

    def reset(self, key):
        achieved, desired = jax.random.uniform(key, (2, 2), minval=-1, maxval=1)
        state = {"achieved_goal": achieved, "desired_goal": desired}
        return state, state

    def step(self, state, action, key):
        state = state | {"achieved_goal": jnp.clip(state["achieved_goal"] + 0.3 * action, -1, 1)}
        reward = self.compute_reward(**state, info={})
        return EnvStep(state, state, reward, False, info={"is_success": reward == 0})
