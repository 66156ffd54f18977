"""One small game, written for each of the host's interfaces. No JAX is imported, so that workers start quickly."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from tests.support.envs import Counter

GOAL, TIME_LIMIT = 5, 4


class Track(gymnasium.Env):
    """Observes (position, time), moves by the action plus 1, and pays 10 x position + time. It reuses its array."""

    observation_space, action_space = spaces.Box(0, 9, (2,)), spaces.Discrete(5)

    def __init__(self):
        self.state = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = 0
        return self.observe(), {}

    def step(self, action):
        self.state += (action + 1, 1)
        position, time = self.state.tolist()
        return self.observe(), 10 * position + time, position >= GOAL, time >= TIME_LIMIT, {}

    def observe(self):
        return self.state


class CopyingTrack(Track):
    def observe(self):
        return self.state.copy()


class OldTrack:
    """The old API cannot tell that a step both ended the episode and reached the time limit."""

    observation_space, action_space = Track.observation_space, Track.action_space

    def __init__(self):
        self._track = Track()

    def reset(self):
        return self._track.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, _ = self._track.step(action)
        return observation, reward, terminated or truncated, {"TimeLimit.truncated": truncated and not terminated}


class NativeTracks(VectorEnv):
    """Resets itself and ignores any mask. Like ALE's, all its instances write their mode into one `metadata`."""

    metadata = {}  # noqa: RUF012
    single_observation_space, single_action_space = Track.observation_space, Track.action_space

    def __init__(self, num_envs, autoreset_mode):
        self.num_envs = num_envs
        self.autoreset_mode = self.metadata["autoreset_mode"] = autoreset_mode
        self.observation_space = batch_space(Track.observation_space, num_envs)
        self.action_space = batch_space(Track.action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.state, self.is_over = np.zeros((self.num_envs, 2), np.float32), np.zeros(self.num_envs, bool)
        return self.state, {}

    def step(self, actions):
        self.state += np.stack([actions + 1, np.ones(self.num_envs)], axis=1)
        self.state[self.is_over] = 0
        position, time = self.state.T.copy()
        terminated, truncated, info = position >= GOAL, time >= TIME_LIMIT, {}
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = self.state.copy()
            self.state[terminated | truncated] = 0
        else:
            self.is_over = terminated | truncated
        return self.state, 10 * position + time, terminated, truncated, info


def normalized_counter():
    return NormalizeReward(NormalizeObservation(Counter(length=5)))


def track_mask(state):
    """Forbids the action that is one more than the time. At the goal it allows nothing."""
    return (np.arange(5) != state[1] + 1) & (state[0] < GOAL)


class Offering(gymnasium.Wrapper):
    """A track that offers its mask in one of the three ways."""

    def __init__(self, way):
        super().__init__(CopyingTrack())
        self._way = way
        if way == "method":
            self.action_masks = lambda: track_mask(self.env.state).tolist()
        if way == "observation":
            self.observation_space = spaces.Dict(state=Track.observation_space, action_mask=spaces.MultiBinary(5))

    def reset(self, *, seed=None, options=None):
        return self._add(*self.env.reset())

    def step(self, action):
        state, *outcome, info = self.env.step(action)
        observation, info = self._add(state, info)
        return observation, *outcome, info

    def _add(self, state, info):
        mask = {"action_mask": track_mask(state).astype(np.int8)}
        return {"state": state} | mask if self._way == "observation" else state, info | (
            mask if self._way == "info" else {}
        )


class Reporting(CopyingTrack):
    """Reports its position, the time only at the goal, and half the time, which is an int where it is whole."""

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"half": 100, "is_success": True}

    def step(self, action):
        state, reward, terminated, truncated, _ = super().step(action)
        position, time = state.tolist()
        info = {"position": position, "half": 0.5 * time if time % 2 else int(time // 2), "name": "track"}
        return (
            state,
            reward,
            terminated,
            truncated,
            info | ({"arrival": time, "is_success": True} if terminated else {}),
        )


class Mixer(gymnasium.Env):
    """Takes nested actions of every kind, insists that they lie in its space, and observes what they add up to."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Dict(
        [
            ("pedals", spaces.Tuple([spaces.Box(0, 9, ()), spaces.MultiDiscrete([3, 4])])),
            ("gear", spaces.Discrete(3, start=1)),
        ]
    )

    def reset(self, *, seed=None, options=None):
        self.total = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.total += 100 * action["gear"] + action["pedals"][0] + 10 * action["pedals"][1][1]
        return np.float32([self.total]), 0.0, False, False, {}
