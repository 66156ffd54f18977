"""Environments that can be told things, and that can save themselves."""

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


class Levels(gymnasium.Env):
    """Observes (where it is, the level at the episode's start, the level now). Each step moves it by the level.

    So the observation depends on the very step at which each call came. Episodes take 5 to 30 steps.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.level, self.n_episodes = 1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.first_level, self.n_left = 0.0, self.level, int(self.np_random.integers(5, 31))
        return self.observe(), {}

    def step(self, action):
        self.position += self.level * (int(action) + self.np_random.random()) / 16
        self.n_left -= 1
        self.n_episodes += not self.n_left
        return self.observe(), float(action) * self.level, not self.n_left, False, {}

    def observe(self):
        return np.array([self.position, self.first_level, self.level], np.float32)

    def harder(self, by=1):
        self.level += by

    def set_level(self, level):
        self.level = level

    def distance(self):
        return self.position

    def distance_per_episode(self):
        return self.position / self.n_episodes

    def log_in(self, user, password):
        raise AssertionError("The password got through.")

    def generator(self):
        return (x for x in ())


class Endless(Levels):
    """Has one episode, unless a wrapper cuts it, and no reset moves it back."""

    position = 0.0

    def reset(self, *, seed=None, options=None):
        position = self.position
        super().reset(seed=seed)
        self.position, self.n_left = position, -1
        return self.observe(), {}

    def get_resume_state(self):
        return {"position": np.float64(self.position), "first_level": self.first_level}

    def set_resume_state(self, state):
        self.position, self.first_level = float(state["position"]), state["first_level"]


def wrapped():
    return wrappers.NormalizeReward(wrappers.TimeLimit(Levels(), 20))


def stacked():
    env = wrappers.StickyAction(wrappers.OrderEnforcing(wrappers.TimeLimit(Endless(), 17)), 0.5)
    env = wrappers.TransformReward(wrappers.RecordEpisodeStatistics(env), lambda reward: np.sqrt(reward))
    env = wrappers.TimeAwareObservation(wrappers.DelayObservation(wrappers.NormalizeObservation(env), 2))
    return wrappers.FrameStackObservation(wrappers.NormalizeReward(env), 3)
