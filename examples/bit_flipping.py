"""A goal environment, and DQN with hindsight on it: flip one bit at a time until all match the goal.

With 15 bits, random play meets its goal in about one episode of 2,000. Run it as `python examples/bit_flipping.py`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

from traxel import models, rl

SETTINGS = {"n_envs": 16, "gamma": 0.9, "model": models.MLP((256,), out_activation=True)}
N_STEPS = 40_000


class BitFlipping(gymnasium.Env):
    """Each step that misses the goal costs 1. An episode has as many steps as there are bits."""

    def __init__(self, n_bits=15):
        bits = spaces.MultiBinary(n_bits)
        self.observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = spaces.Discrete(n_bits)

    def compute_reward(self, achieved_goal, desired_goal, info):
        """Takes one pair of goals, or a batch."""
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.n_steps = 0
        return self.observation(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.n_steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        is_success = bool(reward == 0)
        return self.observation(), reward, is_success, self.n_steps == len(self.bits), {"is_success": is_success}

    def observation(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


if __name__ == "__main__":
    with rl.DQN(BitFlipping, hindsight="future", **SETTINGS) as trainer:
        trainer.run(N_STEPS)
        print(f"It reaches {trainer.policy.evaluate(n_episodes=100).success_rate:.0%} of its goals.")
