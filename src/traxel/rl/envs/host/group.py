"""Host environments that are stepped together, and the plainest such group: a list in this process."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.rl.batches import stack_observations, to_space_type
from traxel.rl.envs.host import wrappers
from traxel.rl.envs.host.old_api import OldApiAdapter, as_gymnasium
from traxel.rl.envs.host.step_results import as_outcomes
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.spaces import Space

Mask = npt.NDArray[np.bool_]
Seeds = npt.NDArray[np.int64]

WHOLE_GROUP = -1
"""In place of an environment's index, for the statistics of a wrapper around all of them."""


class GroupStep(NamedTuple):
    """One step of every environment.

    Attributes:
      observation: What the actions led to; at an episode's end, the final observation.
      is_reset: Marks environments that ignored their action and began an episode. None if none did.
      lost_life: Marks those whose `info["lives"]` fell. None if the environments have no lives.
    """

    observation: Any
    reward: npt.NDArray[np.float64]
    terminated: Mask
    truncated: Mask
    is_reset: Mask | None = None
    lost_life: Mask | None = None


class EnvGroup(abc.ABC):
    """After an episode ends, the caller resets that environment before it steps again.

    Attributes:
      resets_itself: The group cannot be told when, or with which seed, to reset one environment.
      has_reset_steps: Each reset of its own takes a step, which is no transition.
      identities: Tell whether two groups step the very same object.
    """

    n_envs: int
    observation_space: Space
    action_space: Space
    resets_itself = False
    has_reset_steps = False
    identities: frozenset[int] = frozenset()

    @abc.abstractmethod
    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        """Resets where `mask` is true, each with its entry of `seeds`. Returns only those observations."""

    @abc.abstractmethod
    def step(self, actions: npt.NDArray[Any]) -> GroupStep: ...

    @abc.abstractmethod
    def time_limit(self) -> int | None:
        """Returns a length that no episode passes, if the environments declare one."""

    @abc.abstractmethod
    def get_statistics(self) -> dict[int, Statistics]:
        """Returns those of the normalizing wrappers, by the index of each environment that has any."""

    @abc.abstractmethod
    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None: ...

    @contextlib.contextmanager
    def normalizing_by(self, statistics: Statistics) -> Iterator[None]:
        """In the block, every environment's wrappers hold these statistics, and do not update them."""
        own = self.get_statistics()
        self.set_statistics(dict.fromkeys(own, wrappers.frozen(statistics)))
        try:
            yield
        finally:
            self.set_statistics(own)

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the environments that Traxel made. One that the user passed in stays open."""


class LocalEnvs(EnvGroup):
    """Steps environments one after another.

    Args:
      envs: The environments, in either API.
      renew: If given, makes a new environment for each episode.
      is_owner: Whether `close` closes them.
    """

    def __init__(self, envs: Sequence[Any], renew: Callable[[], Any] | None = None, is_owner: bool = True) -> None:
        self._envs = [as_gymnasium(env) for env in envs]
        self._renew, self._is_owner = renew, is_owner
        self._lives: dict[int, Any] = {}
        self.n_envs, self.identities = len(envs), identities_of(envs)
        self.observation_space, self.action_space = (
            self._envs[0].observation_space,
            self._envs[0].action_space,
        )
        self._is_scalar_box = isinstance(self.action_space, gymnasium.spaces.Box) and not self.action_space.shape

    @property
    def first(self) -> Any:
        """The first environment, as the user's code made it."""
        return self._envs[0].env if isinstance(self._envs[0], OldApiAdapter) else self._envs[0]

    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        observations = []
        for index in np.flatnonzero(mask).tolist():
            if self._renew is not None:
                statistics = wrappers.read_statistics(self._envs[index])
                self._envs[index].close()
                self._envs[index] = as_gymnasium(self._renew())
                wrappers.write_statistics(self._envs[index], statistics)
            observation, info = self._envs[index].reset(seed=int(seeds[index]))
            observations.append(observation)
            if isinstance(info, dict) and "lives" in info:
                self._lives[index] = info["lives"]
        return stack_observations(self.observation_space, observations)

    def step(self, actions: npt.NDArray[Any]) -> GroupStep:
        batch = to_space_type(self.action_space, actions)
        # Iterating would turn a Box's zero-dimensional arrays into NumPy scalars.
        each = [np.asarray(action) for action in batch] if self._is_scalar_box else batch
        results = [env.step(action) for env, action in zip(self._envs, each, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return GroupStep(
            stack_observations(self.observation_space, observations),
            *as_outcomes(rewards, terminated, truncated, self.n_envs),
            None,
            self._lost_lives(infos) if self._lives else None,
        )

    def time_limit(self) -> int | None:
        return wrappers.time_limit_of(self.first)

    def get_statistics(self) -> dict[int, Statistics]:
        return {index: found for index, env in enumerate(self._envs) if (found := wrappers.read_statistics(env))}

    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None:
        for index, env in enumerate(self._envs):
            if index in statistics:
                wrappers.write_statistics(env, statistics[index])

    def _lost_lives(self, infos: Sequence[Any]) -> Mask:
        before = self._lives
        self._lives = {
            index: infos[index].get("lives", lives) if isinstance(infos[index], dict) else lives
            for index, lives in before.items()
        }
        return np.array([self._lives.get(index, 0) < before.get(index, 0) for index in range(self.n_envs)])

    def close(self) -> None:
        if self._is_owner:
            for env in self._envs:
                env.close()


def identities_of(envs: Sequence[Any]) -> frozenset[int]:
    """Refuses a group in which one environment would be stepped as several."""
    identities = frozenset(id(getattr(env, "unwrapped", env)) for env in envs)
    if len(identities) < len(envs):
        raise UsageError("The environment's factory returns one object again and again. It must make a new one.")
    return identities
