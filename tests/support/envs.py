"""Tiny environments whose right answers are known."""

import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes (steps so far, the episode's seed mod 1000), pays `reward`, and ends after `length` steps."""

    observation_space = spaces.Box(0, 1000, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, truncates=False):
        self.length, self.reward, self.truncates = length, reward, truncates
        self.seeds, self.is_closed = [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        is_over = self.count >= self.length
        return self.observe(), self.reward, is_over and not self.truncates, is_over and self.truncates, {}

    def observe(self):
        return np.array([self.count, (self.seeds[-1] or 0) % 1000], np.float32)

    def close(self):
        self.is_closed = True


class SeededLength(Counter):
    """Half of its episodes take 1 step, and half take 9."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 9])
        return result


class OldCounter:
    """`Counter` as it would have been written for Gym 0.21."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, **options):
        self._modern, self._seed = Counter(**options), None

    def seed(self, seed):
        self._seed = seed

    def reset(self):
        return self._modern.reset(seed=self._seed)[0]

    def step(self, action):
        observation, reward, terminated, truncated, _ = self._modern.step(action)
        return observation, reward, terminated or truncated, {"TimeLimit.truncated": True} if truncated else {}


class Strict(gymnasium.Env):
    """Has any spaces, gives random observations, and raises on an action outside its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space, f"{action!r} is outside {self.action_space}"
        return self.observe(), float(np.sum(action) > 0), self.np_random.random() < 0.1, False, {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()


class Faulty(Counter):
    """Goes wrong in the named way on its `at`-th step since it was made."""

    def __init__(self, fault, at):
        super().__init__(length=5)
        self.fault, self.at, self.n_steps = fault, at, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.n_steps += 1
        if self.n_steps == self.at:
            match self.fault:
                case "observation":
                    observation[0] = np.nan
                case "reward":
                    reward = np.inf
                case "raise":
                    raise ZeroDivisionError("the simulator broke")
                case "exit":
                    os._exit(7)
                case "hang":
                    time.sleep(600)
        return observation, reward, *rest


class Numbered(gymnasium.Env):
    """Has the spaces of the shards in tests/rl/datasets/dopamine."""

    observation_space, action_space = spaces.Box(0, 255, (2, 2), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.ones((2, 2), np.uint8), {}

    def step(self, action):
        return np.ones((2, 2), np.uint8), float(action), True, False, {}


class Fork(gymnasium.Env):
    """Observes its state, one-hot. From 0, action 0 pays 1 and ends; action 1 pays 0 and leads to 1, where
    action 0 pays 4, action 1 pays -2, and both end. With gamma 0.5, Q is [[1, 2], [4, -2]]."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, is_over = [[1.0, 0.0], [4.0, -2.0]][self.state][action], (self.state, action) != (0, 1)
        self.state = 1
        return 1, reward, is_over, False, {}


class TwoSteps(gymnasium.Env):
    """The first step pays nothing. The second pays 1 - 10 (a - 0.3)^2, for the action scaled to -1..1."""

    observation_space, action_space = spaces.Discrete(2), spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        self.is_last = False
        return 0, {}

    def step(self, action):
        was_last, self.is_last = self.is_last, True
        return 1, was_last * (1 - 10 * (float(action[0]) / 5 - 1.3) ** 2), was_last, False, {}


def two_steps_log(actions):
    """An episode of `TwoSteps` for each of these, which lie from -1 to 1 and are taken in both steps."""
    actions, is_last = np.repeat(np.float32(actions), 2), np.tile([0, 1], len(actions))
    rewards = is_last * (1 - 10 * (actions - 0.3) ** 2)
    return {"observations": is_last, "actions": 5 + 5 * actions[:, None], "rewards": rewards, "terminals": is_last}
